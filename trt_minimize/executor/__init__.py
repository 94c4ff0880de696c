"""Runs tasks: in worker processes that may die, or in this one. It knows nothing of graphs or reports."""
