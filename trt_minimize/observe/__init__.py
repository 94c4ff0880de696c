"""Watching a running script: each call of each build that it makes is compared with PyTorch, in its own process."""
