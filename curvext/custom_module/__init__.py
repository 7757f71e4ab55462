"""BackPACK's layers for single operations, under its module paths. New models can write the operation itself."""

from curvext.custom_module import branching, pad, permute, reduce_tuple, scale_module, slicing

__all__ = ["branching", "pad", "permute", "reduce_tuple", "scale_module", "slicing"]
