"""Per-sample gradients and curvature from one backward pass."""

from curvext import extensions, influence, kronecker
from curvext._engine.base.errors import AssumptionWarning, SlowPathWarning, UnsupportedError
from curvext._engine.drivers.compile.step import compile_step
from curvext._engine.drivers.datasets.accumulate import accumulate
from curvext._engine.graph.head import linear_cross_entropy
from curvext._engine.hooks import disable, extend, samples, unextend
from curvext._engine.plan.explanation import explain
from curvext._engine.plan.rules.user import register_rule
from curvext._engine.run.context import backpack, extract
from curvext.checks._verify import verify
from curvext.extensions._base import Extension
from curvext.utils._cleanup import memory_cleanup

__all__ = [
    "AssumptionWarning",
    "Extension",
    "SlowPathWarning",
    "UnsupportedError",
    "accumulate",
    "backpack",
    "compile_step",
    "disable",
    "explain",
    "extend",
    "extensions",
    "extract",
    "influence",
    "kronecker",
    "linear_cross_entropy",
    "memory_cleanup",
    "register_rule",
    "samples",
    "unextend",
    "verify",
]
