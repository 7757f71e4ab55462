"""Matrix-free products on an existing graph, under BackPACK's module paths."""

from curvext.hessianfree import ggnvp, hvp, lop, rop

__all__ = ["ggnvp", "hvp", "lop", "rop"]
