"""`extend`, `extract`, and the run of one backward pass."""
