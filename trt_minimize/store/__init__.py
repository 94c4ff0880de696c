"""What a hunt keeps on disk: tensors, and the log of trials."""
