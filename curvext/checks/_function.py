"""A user's function or module, as a pure function from named inputs to named outputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from curvext._engine import disable, keystr, tree_flatten_with_path, unintercepted
from curvext.checks._sandbox import Sandbox, map_leaves

Selector = Sequence[int | str] | int | str | None
# Tensors by their name in messages, under the key that selects them.
_Choices = dict[int | str, dict[str, Tensor]]


class Coordinate(NamedTuple):
    """One number of an input, by its row-major position."""

    input: str
    position: int


class _Evaluation(NamedTuple):
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    sandbox: Sandbox


class CheckedFunction:
    """Evaluates and differentiates `fn` around `args`, leaving no trace. Results are float64, on the CPU.

    Attributes:
        inputs: The selected inputs, as the caller gave them.
        outputs: The values of the selected outputs.
        epsilon: The machine epsilon of the precision that `fn` runs in.
    """

    def __init__(
        self, fn: Callable[..., Any], args: tuple[Any, ...], input_selector: Selector, output_selector: Selector
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn is a {type(fn).__name__}. Pass the function or module itself, then its arguments.")
        self._fn, self._output_selector = fn, output_selector
        self._args = map_leaves(float, lambda number: torch.tensor(number, dtype=torch.float64), args)
        self.inputs = _select("input", _input_choices(fn, self._args), input_selector)
        self._widen = True
        if not self._runs():
            self._widen = False
        with self._run() as run:
            self.outputs = {name: _plain(output) for name, output in run.outputs.items()}
            self.epsilon = run.sandbox.epsilon()
        self._require_repeatable()

    def describe(self, entry: Coordinate) -> str:
        return subscript(entry.input, self.inputs[entry.input], entry.position)

    def value(self, output: str, entry: Coordinate, move: float) -> Tensor:
        """The output after `move` is added to one entry."""
        try:
            with self._run(entry, move) as run:
                return _plain(run.outputs[output])
        except Exception as error:
            error.add_note(
                f"This happened with {self.describe(entry)} moved by {move:g}. If that leaves the domain of fn, "
                "lower delta, or leave the input out with input_selector."
            )
            raise

    def jacobians(
        self, output: str, rows: Callable[[Tensor], Tensor], entry: Coordinate | None = None, move: float = 0.0
    ) -> dict[str, Tensor]:
        """Autograd's Jacobian of the vector `rows(output)`: `[rows, entries]` for each input."""
        with self._run(entry, move) as run:
            gradients = [_gradient(row, run.inputs) for row in rows(run.outputs[output].cpu().double())]
        return {name: torch.stack([gradient[name] for gradient in gradients]) for name in self.inputs}

    @contextmanager
    def _run(self, entry: Coordinate | None = None, move: float = 0.0) -> Iterator[_Evaluation]:
        # Gradients stay on even for a plain value, since fn may itself take a derivative.
        with torch.enable_grad(), unintercepted(), disable():
            leaves = {
                tensor: tensor.detach().to(torch.float64 if self._widen else tensor.dtype, copy=True)
                for tensor in self.inputs.values()
            }
            if entry is not None:
                moved = leaves[self.inputs[entry.input]]
                moved[_unravel(entry.position, moved)] += move
            # Clones, since autograd forbids fn to write into a leaf.
            sandbox = Sandbox({tensor: leaf.requires_grad_().clone() for tensor, leaf in leaves.items()}, self._widen)
            with sandbox.call(self._fn, self._args) as result:
                outputs = _select("output", _output_choices(result), self._output_selector)
                yield _Evaluation({name: leaves[tensor] for name, tensor in self.inputs.items()}, outputs, sandbox)

    def _runs(self) -> bool:
        try:
            with self._run() as run:
                for output in run.outputs.values():
                    _gradient(output.sum(), run.inputs)
        except Exception:  # A kernel can refuse float64 in any way. Any other error comes again in the next run.
            return False
        return True

    def _require_repeatable(self) -> None:
        with self._run() as run:
            again = {name: _plain(output) for name, output in run.outputs.items()}
        for name, value in self.outputs.items():
            if not value.isfinite().all():
                raise ValueError(
                    f"{name} holds NaN or infinity, so it has no differences. Check at another point, "
                    "or return only the finite entries."
                )
            if again[name].shape != value.shape or (again[name] - value).norm() > 100 * self.epsilon * value.norm():
                raise ValueError(
                    f"{name} differs between two calls with the same inputs. Only torch's global generators are "
                    "rewound: seed any other source of randomness inside fn, and keep no state between calls."
                )


def subscript(name: str, tensor: Tensor, position: int) -> str:
    """Name an entry as Python would index it, such as `weight[1, 2]`."""
    return f"{name}{list(_unravel(position, tensor))}" if tensor.ndim else name


def _unravel(position: int, tensor: Tensor) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(position, tensor.shape)))


def _plain(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().cpu().double()


def _gradient(scalar: Tensor, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    leaves = list(inputs.values())
    if scalar.requires_grad:
        gradients = torch.autograd.grad(scalar, leaves, retain_graph=True, materialize_grads=True)
    else:
        gradients = tuple(map(torch.zeros_like, leaves))
    return {name: _plain(gradient).flatten() for name, gradient in zip(inputs, gradients)}


def _input_choices(fn: Callable[..., Any], args: tuple[Any, ...]) -> _Choices:
    choices: _Choices = {position: _checkable(f"args[{position}]", arg) for position, arg in enumerate(args)}
    if isinstance(fn, nn.Module):
        choices |= {name: _checkable(name, p) for name, p in fn.named_parameters() if p.requires_grad}
    return choices


def _output_choices(result: Any) -> _Choices:
    if not isinstance(result, Mapping | tuple | list):
        return {0: _checkable("output", result)}
    items = result.items() if isinstance(result, Mapping) else enumerate(result)
    return {key: _checkable(f"output[{key!r}]", part) for key, part in items}


def _checkable(name: str, tree: Any) -> dict[str, Tensor]:
    return {name + keystr(path): leaf for path, leaf in tree_flatten_with_path(tree)[0] if _is_checkable(leaf)}


def _is_checkable(leaf: Any) -> bool:
    if not isinstance(leaf, Tensor) or not leaf.numel():
        return False
    if leaf.is_complex():
        raise TypeError("Complex inputs and outputs cannot be checked. Pass and return torch.view_as_real of them.")
    return leaf.is_floating_point() and leaf.layout == torch.strided


def _select(role: str, choices: _Choices, selector: Selector) -> dict[str, Tensor]:
    available = [key for key, tensors in choices.items() if tensors]
    if not available:
        raise ValueError(
            f"fn has no {role} to check. That takes a dense floating-point tensor with at least one entry"
            + (", or a float such as 2.0." if role == "input" else ", computed with torch operations.")
        )
    keys = available if selector is None else [selector] if isinstance(selector, int | str) else list(selector)
    if not keys or any(key not in available for key in keys):
        raise ValueError(f"{role}_selector is {keys}, but must be one or more of {available}, or None for all.")
    return {name: tensor for key in keys for name, tensor in choices[key].items()}
