"""Errors, argument checks, caches, ranks, and what curvext knows of torch's insides."""
