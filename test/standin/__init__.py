"""A stand-in for a GPU: the torch device "sim", on the host's memory. It needs a C++ compiler.

Like a GPU, it has a backward thread and a generator of its own, refuses CPU operands, and makes the autograd nodes of
CUDA or MPS. It can count transfers. It has no streams, autocast or kernels of its own, so it tells nothing of speed.
"""

from test.standin.backend import COMPILER, install, transfers, without_float64
from test.standin.nodes import like_cuda, like_mps

__all__ = ["COMPILER", "install", "like_cuda", "like_mps", "transfers", "without_float64"]
