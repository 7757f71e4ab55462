"""Rules: from the cotangent of an operation's output to the per-sample gradients of its parameter."""

from curvext._rules import broadcast, convolution, embedding, experts, linear, normalization, recurrent, user  # noqa: F401
