"""Runs tasks: in worker processes that may die, or in this one. It knows nothing of graphs or reports.

A trial that crashes its worker is repeated up to four times. Once a crash has repeated, later ones with its message are
not. When memory runs out, the trial is repeated with half as many workers, and the others come back later. A worker
that hangs in an import ends the hunt after `--timeout` plus 60 s, or plus 10 s for a plug-in.
"""
