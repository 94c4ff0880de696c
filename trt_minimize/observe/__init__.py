"""Watching a running script: each call of each build that it makes is compared with PyTorch, in its own process.

A compiled function is rehearsed: its own code runs first, in the script's grad mode, and `is_compiling()` tells it what
it tells the compiled code. A difference counts only if it is still there when PyTorch runs the traced graphs.

Cuts never read or write the script's engine cache. On standard TensorRT they start from a copy of its timing cache.
"""
