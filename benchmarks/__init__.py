"""Speed and scale. docs/benchmarks.md has the method and the figures."""
