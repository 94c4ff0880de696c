"""One trial, and the pool that runs many safely."""
