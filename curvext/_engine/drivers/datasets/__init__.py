"""Passes over data sets and ranks, merged into the results of one big batch."""
