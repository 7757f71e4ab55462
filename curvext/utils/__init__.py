"""Small conversions, under BackPACK's module paths."""

from curvext.utils import convert_parameters, kroneckers

__all__ = ["convert_parameters", "kroneckers"]
