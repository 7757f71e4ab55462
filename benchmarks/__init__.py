"""Benchmarks of curvext against a plain step and against its peers."""
