"""The matrices that `HBP` can approximate, under BackPACK's module path."""

from curvext.extensions._hbp import Curvature

__all__ = ["Curvature"]
