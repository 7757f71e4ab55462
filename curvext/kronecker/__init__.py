"""Linear algebra on Kronecker-factored blocks of curvature."""

from curvext.kronecker._algebra import Kronecker
from curvext.kronecker._ekfac import ekfac

__all__ = ["Kronecker", "ekfac"]
