"""Linear algebra on Kronecker-factored blocks of curvature."""

from curvext.kronecker._algebra import Kronecker

__all__ = ["Kronecker"]
