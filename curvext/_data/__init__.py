"""Passes over the user's `data`, with each batch weighted so that the result is that of one big batch."""

from curvext._data.batch import scratch_buffers
from curvext._data.passes import Data, Forward, Totals
from curvext._data.weights import Reduction

__all__ = ["Data", "Forward", "Reduction", "Totals", "scratch_buffers"]
