"""Rules: from the cotangent of an operation's output to the per-sample gradients of its parameter."""

from curvext._engine.plan.rules import (  # noqa: F401
    broadcast,
    convolution,
    embedding,
    experts,
    head,
    linear,
    normalization,
    recurrent,
    user,
)
