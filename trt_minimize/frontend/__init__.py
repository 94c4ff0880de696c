"""Files -> a model and its samples."""
