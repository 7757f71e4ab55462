"""From a graph to a plan: where the loss begins, where the samples lie, and a rule for each use of a parameter."""
