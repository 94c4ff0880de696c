"""Strategies over node ids, edges and outcomes. Nothing here imports torch."""
