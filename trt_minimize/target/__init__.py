"""What the user runs: an export build, a `torch.compile` build, or a file that they ship."""
