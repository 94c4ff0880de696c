"""A model as functional ATen nodes, the values that they take in PyTorch, and the cuts that trials lower."""
