"""Running a model that is lowered in whole or in part. `apply_fix` needs this, and no search."""
