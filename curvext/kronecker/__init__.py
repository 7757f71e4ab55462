"""Linear algebra on Kronecker-factored blocks of curvature."""

from curvext.kronecker._algebra import Block, EigenBlock, Kronecker
from curvext.kronecker._ekfac import ekfac

__all__ = ["Block", "EigenBlock", "Kronecker", "ekfac"]
