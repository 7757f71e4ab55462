"""Eigenpairs, trace and spectral density of a symmetric operator, from its products alone.

An operator is one of `curvext.operators`, a symmetric tensor, a Kronecker block, a dict of blocks that stands for their
block-diagonal matrix, or any object with `shape`, `dtype`, `device` and `@` on a matrix. Random vectors are seeded from
torch's global generator. If the operator has a `group`, every rank must make the same call, and all use the first
rank's seed.
"""

from curvext.spectrum._density import density, plot_density
from curvext.spectrum._eigenpairs import top_eigenpairs
from curvext.spectrum._trace import trace

__all__ = ["density", "plot_density", "top_eigenpairs", "trace"]
