"""Per-sample gradients and curvature from one backward pass."""

from curvext import extensions
from curvext._datasets.accumulate import accumulate
from curvext._engine.context import backpack, extract
from curvext._engine.hooks import disable, extend, samples, unextend
from curvext._errors import AssumptionWarning, SlowPathWarning, UnsupportedError
from curvext._plan.explanation import explain
from curvext._rules.user import register_rule
from curvext._verify.report import verify
from curvext.extensions._base import Extension
from curvext.utils._cleanup import memory_cleanup

__all__ = [
    "AssumptionWarning",
    "Extension",
    "SlowPathWarning",
    "UnsupportedError",
    "accumulate",
    "backpack",
    "disable",
    "explain",
    "extend",
    "extensions",
    "extract",
    "memory_cleanup",
    "register_rule",
    "samples",
    "unextend",
    "verify",
]
