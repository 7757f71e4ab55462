"""Per-sample gradients and curvature from one backward pass."""

from curvext._errors import SlowPathWarning, UnsupportedError

__all__ = ["SlowPathWarning", "UnsupportedError"]
