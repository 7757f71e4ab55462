"""Small conversions, under BackPACK's module paths."""

from curvext.utils import convert_parameters, examples, kroneckers

__all__ = ["convert_parameters", "examples", "kroneckers"]
