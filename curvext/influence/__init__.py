"""Which training samples a prediction rests on: inner products of gradients, through the inverse curvature."""

from curvext.influence._index import Index
from curvext.influence._scores import scores, self_scores

__all__ = ["Index", "scores", "self_scores"]
