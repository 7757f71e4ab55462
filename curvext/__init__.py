"""Per-sample gradients and curvature from one backward pass."""

from curvext import (
    checks,
    custom_module,
    extensions,
    hessianfree,
    influence,
    kronecker,
    monitor,
    operators,
    optim,
    privacy,
    spectrum,
    utils,
)
from curvext._engine.base.errors import AssumptionWarning, SlowPathWarning, UnsupportedError
from curvext._engine.drivers.compile.step import compile_step
from curvext._engine.drivers.datasets.accumulate import accumulate
from curvext._engine.forms.reductions.custom import Block, Outers
from curvext._engine.graph.head import linear_cross_entropy
from curvext._engine.hooks import disable, extend, samples, unextend
from curvext._engine.plan.explanation import explain
from curvext._engine.plan.rules.user import register_rule
from curvext._engine.run.context import backpack, extract
from curvext._engine.run.extension import Extension
from curvext.checks._verify import verify
from curvext.utils._cleanup import memory_cleanup

__version__ = "0.1.0"

__all__ = [
    "AssumptionWarning",
    "Block",
    "Extension",
    "Outers",
    "SlowPathWarning",
    "UnsupportedError",
    "accumulate",
    "backpack",
    "checks",
    "compile_step",
    "custom_module",
    "disable",
    "explain",
    "extend",
    "extensions",
    "extract",
    "hessianfree",
    "influence",
    "kronecker",
    "linear_cross_entropy",
    "memory_cleanup",
    "monitor",
    "operators",
    "optim",
    "privacy",
    "register_rule",
    "samples",
    "spectrum",
    "unextend",
    "utils",
    "verify",
]
