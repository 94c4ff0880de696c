"""Running hunts: each from its model to its report."""
