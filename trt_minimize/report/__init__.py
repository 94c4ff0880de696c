"""One data model, and views of it. Nothing here imports torch."""
