"""(K + damping·I)⁻¹, checked against the model before any pass."""

from collections.abc import Mapping
from math import prod
from typing import Any, Literal

import torch
from torch import Tensor, nn

from curvext._engine import chunk_size, spans
from curvext.kronecker._algebra import EigenBlock, Kronecker, is_one_vector, naming, require_damping
from curvext.kronecker._scope import Scope, fits_both, partners

Damping = float | Literal["auto"]
_AUTO_DAMPING = 0.1  # Of a block's mean eigenvalue.


def checked_damping(damping: Damping) -> Damping:
    if not isinstance(damping, str):
        require_damping(damping)
        return float(damping)
    if damping != "auto":
        raise ValueError(f"damping must be a number or 'auto', not {damping!r}.")
    return damping


class Inverse:
    """The scopes that cover the parameters, each with its block on the parameter's device.

    Args:
        device: Where all parameters are worked on, if FSDP stores them elsewhere.
        argument: What the user calls `curvature`.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Mapping[str, Tensor],
        curvature: Mapping[str, Any] | None,
        damping: Damping,
        device: torch.device | None = None,
        argument: str = "curvature",
    ) -> None:
        self._device, self._argument = device, argument
        self.parameters, self.damping, self.is_identity = parameters, checked_damping(damping), curvature is None
        self.of_identity = 1 / (1 + (_AUTO_DAMPING if self.damping == "auto" else self.damping))
        if curvature is None:
            self.scopes = [Scope(name, None, parameter) for name, parameter in parameters.items()]
            return
        if not isinstance(curvature, Mapping):
            raise TypeError(
                f"{argument} must map parameter names to blocks, as ekfac's result does, not be a "
                f"{type(curvature).__name__}."
            )
        biases = partners(model, parameters)
        scopes = [
            self._scope(name, curvature[name], parameters[biases[name]] if name in biases else None)
            for name in parameters
            if name in curvature
        ]
        joined = {id(scope.bias) for scope in scopes}
        self.scopes = [scope for scope in scopes if id(scope.weight) not in joined]
        if missing := [name for name, p in parameters.items() if name not in curvature and id(p) not in joined]:
            raise ValueError(
                f"{argument} has no block for '{missing[0]}'{f' and {len(missing) - 1} more' * (len(missing) > 1)}. "
                "Fit it on this model, and pass the same `params` as there."
            )
        for scope in self.scopes:
            with naming(scope.name):
                self.eigenvalues(scope)

    def _scope(self, name: str, given: Any, bias: Tensor | None) -> Scope:
        weight = self.parameters[name]
        with naming(name):
            block = Kronecker(given) if isinstance(given, list | tuple) else given
            block = block._eigen if isinstance(block, Kronecker) else block
            if not isinstance(block, EigenBlock):
                raise TypeError(
                    f"{self._argument}['{name}'] is a {type(given).__name__}. Pass a block of ekfac, a Kronecker or "
                    "a list of factors. A diagonal d is [d.flatten()]."
                )
            sizes = block.eigenvalues.shape
            is_joined = bias is not None and fits_both(sizes, weight, bias)
            if not is_joined and not is_one_vector(weight.shape, sizes):
                raise ValueError(
                    f"Factors of sizes {list(sizes)} do not fit the shape {list(weight.shape)}. Fit the curvature on "
                    "this model. With join_bias, `params` must hold the bias too."
                )
        bases = [None if basis is None else basis.to(self.device_of(weight)) for basis in block.bases]
        return Scope(
            name, EigenBlock(bases, block.eigenvalues.to(self.device_of(weight))), weight, bias if is_joined else None
        )

    def device_of(self, parameter: Tensor) -> torch.device:
        return self._device or parameter.device

    def eigenvalues(self, scope: Scope) -> Tensor:
        """Return those of K + damping·I, flat."""
        assert scope.block is not None
        if self.damping != "auto":
            return scope.block._invertible(self.damping)
        values = scope.block.eigenvalues.flatten()
        # A block of zeros has no scale, as for a parameter that the data never reached. It is left out.
        return torch.where(values.any(), values + _AUTO_DAMPING * values.mean(), torch.inf)

    def solve(self, stacks: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """Multiply Q vectors, given as `[Q, *p]` or flat for each parameter. There must be blocks."""
        solved: dict[Tensor, Tensor] = {}
        for scope in self.scopes:
            assert scope.block is not None
            parts = [stacks[parameter].to(self.device_of(parameter)) for parameter in scope.parameters]
            joined = parts[0] if scope.bias is None else _with_bias(scope, *parts)
            found = self.solve_rotated(scope, scope.block.to_eigenbasis(joined).contiguous().clone(), 1.0)
            solved.update(zip(scope.parameters, scope.split(found)))
        return solved

    def solve_rotated(self, scope: Scope, rotated: Tensor, factor: float) -> Tensor:
        """Turn a stack of Qᵀg into factor · (K + damping·I)⁻¹g, in place."""
        if scope.block is None:
            return rotated.mul_(factor * self.of_identity)
        rows, scales = rotated.view(len(rotated), prod(scope.shape)), factor / self.eigenvalues(scope)
        for span in spans(len(rows), chunk_size(rows.device) // rows.shape[1]):
            rows[span] = scope.block._from_eigenbasis(rows[span] * scales)
        return rotated


def _with_bias(scope: Scope, weights: Tensor, biases: Tensor) -> Tensor:
    """Undo `scope.split`."""
    axis = 1 + scope.input_axis
    weights = weights.reshape(len(weights), len(scope.weight), -1)
    return torch.cat([weights, biases.unsqueeze(axis)], axis)
