"""Curvature matrices of the loss over a whole data set, known by their products."""

from curvext.operators._curvature import GGN, EmpiricalFisher, Hessian
from curvext.operators._operator import SymmetricOperator

__all__ = ["GGN", "EmpiricalFisher", "Hessian", "SymmetricOperator"]
