"""Natural gradients for any `torch.optim` optimizer."""

from curvext.optim._kernel import KernelNaturalGradient
from curvext.optim._kfac import KFACPreconditioner

__all__ = ["KFACPreconditioner", "KernelNaturalGradient"]
