"""Trials: frozen descriptions of one experiment each, and the code that runs them in a worker."""
