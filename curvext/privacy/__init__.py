"""Differentially private training: clipped per-sample gradients, noise, Poisson sampling and the budget spent."""

from curvext.privacy._adam import CorrectedAdam
from curvext.privacy._engine import PrivacyEngine
from curvext.privacy._loader import poisson_loader

__all__ = ["CorrectedAdam", "PrivacyEngine", "poisson_loader"]
