"""`HBP`, under BackPACK's module path."""

from curvext.extensions._hbp import HBP

__all__ = ["HBP"]
