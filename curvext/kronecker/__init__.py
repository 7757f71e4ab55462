"""Linear algebra on Kronecker-factored blocks of curvature."""

from curvext.kronecker._algebra import AnyBlock, EigenBlock, Kronecker
from curvext.kronecker._ekfac import ekfac

__all__ = ["AnyBlock", "EigenBlock", "Kronecker", "ekfac"]
