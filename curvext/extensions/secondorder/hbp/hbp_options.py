"""The three strategies of `HBP`."""

from curvext.extensions._hbp import BackpropStrategy, ExpectationApproximation, LossHessianStrategy

__all__ = ["BackpropStrategy", "ExpectationApproximation", "LossHessianStrategy"]
