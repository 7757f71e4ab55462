"""Compare autograd's derivatives with central differences."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from curvext._engine import warn
from curvext.checks._function import CheckedFunction, Coordinate, Selector, subscript

__all__ = ["GradientMismatch", "check_gradient", "check_jacobian"]


class GradientMismatch(AssertionError):
    """Autograd and central differences disagree. The message names the input, the index and both values."""


@torch.inference_mode(False)
def check_gradient(
    fn: Callable[..., Any],
    *args: Any,
    delta: float = 1e-3,
    max_error: float = 1e-3,
    input_selector: Selector = None,
    output_selector: Selector = None,
    sampling_times: int = -1,
    reduce_output: bool = False,
) -> None:
    """Check the gradient of each output of `fn(*args)` against (f(x + δeᵢ) − f(x − δeᵢ)) / 2δ.

    An output of several entries is summed with fixed random weights, so one backward pass covers all of it.
    `fn` runs on float64 copies of the tensors that it uses, with the same random numbers each time; the
    caller's tensors, modules and torch's generators stay as they were.

    Args:
        fn: A function or a module. It returns a tensor, or a tuple, list or dict that holds some.
        *args: Its arguments. The inputs to check are the floating-point tensors of any shape and the Python
            floats among them, also inside containers, and the trainable parameters if `fn` is a module.
            A float reaches `fn` as a tensor of shape `[]`.
        delta: The first step δ. An entry that disagrees is tried again with steps down to δ/1000, and
            beside the point if that lies on a kink.
        max_error: The error allowed: absolute for a derivative below 1, relative above.
        input_selector: The positions in `args` and the names of parameters to check. By default, all.
        output_selector: The positions or dict keys of the outputs to check. By default, all.
        sampling_times: How many entries of each input to check, the same ones at each call; -1 for all.
            Each costs two forward passes for each output.
        reduce_output: Whether to sum each output with weights of one.

    Raises:
        GradientMismatch: At the first derivative that disagrees.
    """
    if not isinstance(sampling_times, int) or (sampling_times < 1 and sampling_times != -1):
        raise ValueError(f"sampling_times must be a positive integer, or -1 for all entries, not {sampling_times!r}.")
    _require_positive(delta=delta, max_error=max_error)
    function = CheckedFunction(fn, args, input_selector, output_selector)
    for output, value in function.outputs.items():
        if value.numel() == 1:
            label, weights = output, torch.ones_like(value)
        elif reduce_output:
            label, weights = f"the sum of {output}", torch.ones_like(value)
        else:
            label, weights = f"a randomly weighted sum of {output}", _random_weights(value)
        _Comparison(function, output, delta, max_error, weights, label).run(sampling_times)


@torch.inference_mode(False)
def check_jacobian(
    fn: Callable[..., Any],
    *args: Any,
    delta: float = 1e-3,
    max_error: float = 1e-3,
    input_selector: Selector = None,
    output_selector: Selector = None,
) -> None:
    """Check each entry of the Jacobian of `fn(*args)` against (fⱼ(x + δeᵢ) − fⱼ(x − δeᵢ)) / 2δ.

    The arguments are those of `check_gradient`. This check also names the entry of the output that is wrong,
    and for that takes a backward pass for each entry and the memory of the whole Jacobian.

    Raises:
        GradientMismatch: At the first derivative that disagrees.
    """
    _require_positive(delta=delta, max_error=max_error)
    function = CheckedFunction(fn, args, input_selector, output_selector)
    for output in function.outputs:
        _Comparison(function, output, delta, max_error).run()


@dataclass
class _Comparison:
    """Both derivatives of one output. The rows of its Jacobian are its entries, or their one weighted sum."""

    function: CheckedFunction
    output: str
    delta: float
    max_error: float
    weights: Tensor | None = None
    label: str | None = None

    def __post_init__(self) -> None:
        self.center = self.function.outputs[self.output]
        self.magnitude = self.center.norm().item()

    def run(self, sampling_times: int = -1) -> None:
        jacobians = self.function.jacobians(self.output, self._rows)
        sampler = random.Random(0)
        for name, jacobian in jacobians.items():
            indices = range(jacobian.shape[1])
            for index in sampler.sample(indices, sampling_times) if 0 < sampling_times < len(indices) else indices:
                self._compare(Coordinate(name, index), jacobian[:, index])
        slope = max(1.0, *(jacobian.abs().max().item() for jacobian in jacobians.values()))
        if (blur := self._rounding(self.delta)) > 10 * self.max_error * slope:
            warn(f"Rounding in {self.output} hides errors below {blur:.1g}. Raise delta for a sharper check.")

    def _compare(self, entry: Coordinate, autograd: Tensor) -> None:
        agrees = torch.zeros_like(autograd, dtype=torch.bool)
        # A shorter step passes under a nearby kink or a sharp bend, until rounding takes over.
        shorter = (self.delta / 10**power for power in (1, 2, 3))
        for step in [self.delta, *(step for step in shorter if self._rounding(step) < self.max_error)]:
            central, bend = self._differences(entry, step)
            tolerance = self._tolerance(entry, autograd, step)
            agrees |= (autograd - central).abs() < tolerance
            if agrees.all():
                return
        # On a kink, or at the edge of the domain, there is no derivative to compare with. Just beside it there is.
        on_kink = ~agrees & ~(bend < tolerance) & autograd.isfinite()
        if on_kink.any():
            agrees |= on_kink & self._agrees_beside(entry, step)
        if not agrees.all():
            row = int(agrees.logical_not().nonzero()[0])
            raise GradientMismatch(
                f"The derivative of {self.label or subscript(self.output, self.center, row)} with respect to "
                f"{self.function.describe(entry)} is {autograd[row]:.8g} by autograd, "
                f"but {central[row]:.8g} by central differences (step {step:g}, max_error {self.max_error:g})."
            )

    def _agrees_beside(self, entry: Coordinate, step: float) -> Tensor:
        offset = 2 * self.delta
        autograd = self.function.jacobians(self.output, self._rows, entry, offset)[entry.input][:, entry.position]
        central, bend = self._differences(entry, step, offset)
        return (autograd - central).abs() < self._tolerance(entry, autograd, step) + bend

    def _differences(self, entry: Coordinate, step: float, offset: float = 0.0) -> tuple[Tensor, Tensor]:
        """For each row, the mean of the slopes to the left and to the right, and the gap between them."""
        center = self.function.value(self.output, entry, offset) if offset else self.center
        left, right = (
            self._rows(self.function.value(self.output, entry, offset + move) - center) / move for move in (-step, step)
        )
        return (left + right) / 2, (right - left).abs()

    def _rows(self, output: Tensor) -> Tensor:
        return output.flatten() if self.weights is None else (self.weights * output).sum()[None]

    def _tolerance(self, entry: Coordinate, autograd: Tensor, step: float) -> Tensor:
        coordinate = abs(self.function.inputs[entry.input].flatten()[entry.position].item())
        step_error = self.function.epsilon * coordinate / step
        return self.max_error * autograd.abs().clamp(min=1) + step_error * autograd.abs() + self._rounding(step)

    def _rounding(self, step: float) -> float:
        """What a few last digits of the output add to a difference quotient."""
        return 4 * self.function.epsilon * self.magnitude / step


def _random_weights(like: Tensor) -> Tensor:
    """Unequal weights show errors that cancel in a plain sum. None is near zero, where it would hide an entry."""
    uniform = (
        torch.rand(like.shape, generator=torch.Generator("cpu").manual_seed(0), dtype=like.dtype, device="cpu") - 0.5
    )
    return 2 * uniform + uniform.sign() / 2


def _require_positive(**numbers: float) -> None:
    for name, number in numbers.items():
        if not 0 < number < math.inf:
            raise ValueError(f"{name} must be positive and finite, not {number}.")
