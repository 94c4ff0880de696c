"""What a hunt has seen, what that decides, and the report of it. Nothing here imports torch."""
