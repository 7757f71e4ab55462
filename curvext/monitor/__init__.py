"""Gradient noise, outlying samples and sharpness of a training run."""

from curvext.monitor._monitor import Monitor
from curvext.monitor._statistics import Outlier

__all__ = ["Monitor", "Outlier"]
