"""The quantities that `extract` computes.

There are N samples. With predictions f, J = df/dθ, g = dL/df and H = d²L/df², sample n owns some rows of
each: its gradient is gₙ = Jₙᵀg and its Gauss-Newton matrix Gₙ = JₙᵀHₙJₙ. Both carry the loss's reduction
factor, so `grad_batch.sum(0)` equals `grad`. In the shapes, `p` is the parameter's shape.
"""

from curvext.extensions._clipping import ClippedGrad
from curvext.extensions._directional import DirectionalGrad
from curvext.extensions._ggn import (
    BatchDiagGGNExact,
    BatchDiagGGNMC,
    DiagGGNExact,
    DiagGGNMC,
    GGNGram,
    SqrtGGNExact,
    SqrtGGNMC,
)
from curvext.extensions._gradients import BatchDotGrad, BatchGrad, BatchL2Grad, SumGradSquared
from curvext.extensions._hbp import HBP
from curvext.extensions._hessian import BatchDiagHessian, DiagHessian
from curvext.extensions._jacobians import Jacobian, TangentKernel
from curvext.extensions._kfra import KFRA
from curvext.extensions._kronecker import KFAC, KFLR, EmpiricalKFAC
from curvext.extensions._products import GGNMP, HMP, PCHMP
from curvext.extensions._projected import ProjectedGrad
from curvext.extensions._variance import Variance

__all__ = [
    "GGNMP",
    "GGNGram",
    "HBP",
    "HMP",
    "KFAC",
    "KFLR",
    "KFRA",
    "PCHMP",
    "BatchDiagGGNExact",
    "BatchDiagGGNMC",
    "BatchDiagHessian",
    "BatchDotGrad",
    "BatchGrad",
    "BatchL2Grad",
    "ClippedGrad",
    "DiagGGNExact",
    "DiagGGNMC",
    "DiagHessian",
    "DirectionalGrad",
    "EmpiricalKFAC",
    "Jacobian",
    "ProjectedGrad",
    "SqrtGGNExact",
    "SqrtGGNMC",
    "SumGradSquared",
    "TangentKernel",
    "Variance",
]
