"""Recurrent layers: fused in the forward pass, and unrolled into plain operations only when a pass extracts.

A fused kernel hides its linear maps. So its results pass through a node that keeps the layer's inputs, and whose
slots lead to them and to the weights. The fused nodes behind it are for plain backward passes alone.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from curvext._engine.base.torch.nodes import output_device, output_shape
from curvext._engine.forms.kernels.memory import output

State = tuple[Tensor, ...]
Cell = Callable[[Tensor, Tensor, State], State]  # From the input's and the state's linear maps to the next state.


def lstm(from_input: Tensor, from_state: Tensor, state: State) -> State:
    write, forget, candidate, read = (from_input + from_state).chunk(4, -1)
    memory = torch.addcmul(forget.sigmoid() * state[1], write.sigmoid(), candidate.contiguous().tanh())
    return read.sigmoid() * memory.tanh(), memory


def gru(from_input: Tensor, from_state: Tensor, state: State) -> State:
    (input_reset, input_update, input_new), (reset, update, new) = from_input.chunk(3, -1), from_state.chunk(3, -1)
    candidate = (input_new + (input_reset + reset).sigmoid() * new).tanh()
    return (candidate + (input_update + update).sigmoid() * (state[0] - candidate),)


def rnn_tanh(from_input: Tensor, from_state: Tensor, state: State) -> State:
    return ((from_input + from_state).tanh(),)


def rnn_relu(from_input: Tensor, from_state: Tensor, state: State) -> State:
    return ((from_input + from_state).relu(),)


class RecurrentOptions(NamedTuple):
    """The options of a recurrent layer. `sizes` has the number of sequences at each step of a packed batch."""

    cell: Cell
    has_biases: bool
    layers: int
    bidirectional: bool
    batch_first: bool
    sizes: tuple[int, ...] | None

    @property
    def states(self) -> int:
        return 2 if self.cell is lstm else 1

    @property
    def first_input(self) -> int:
        """The slot of the input. Those before it hold the fused results, and states and weights follow."""
        return 1 + self.states

    @property
    def first_weight(self) -> int:
        return 2 * self.first_input

    def to_rows(self, tensor: Tensor) -> Tensor:
        """Return `[rows, width]`, step by step."""
        return tensor if self.sizes else (tensor.transpose(0, 1) if self.batch_first else tensor).flatten(0, 1)

    def from_rows(self, rows: Tensor, sequences: int) -> Tensor:
        if self.sizes:
            return rows
        steps = rows.unflatten(-2, (-1, sequences))
        return steps.transpose(-3, -2) if self.batch_first else steps


# For the number of a weight: its inputs and outputs, step by step. An edge lets the output itself be freed.
Maps = dict[int, list[tuple[Tensor, GradientEdge]]]


def unroll(
    stack: RecurrentOptions,
    inputs: Tensor,
    initial: State,
    weights: Sequence[Tensor],
    dropout: float = 0,
    maps: Maps | None = None,
) -> State:
    """Return what the fused kernel does. `maps` is filled with what each weight read and gave."""
    directions, sequences = 1 + stack.bidirectional, initial[0].shape[1]
    each, x = len(weights) // (stack.layers * directions), stack.to_rows(inputs)
    sizes = stack.sizes or [sequences] * inputs.shape[stack.batch_first]
    states: list[State] = list(zip(*(part.unbind() for part in initial)))

    def linear(number: int, tensor: Tensor) -> Tensor:
        mapped = F.linear(
            tensor, weights[number], weights[number + 2] if stack.has_biases and number % each < 2 else None
        )
        if maps is not None:
            maps.setdefault(number, []).append((tensor, get_gradient_edge(mapped.requires_grad_())))
        return mapped

    def scan(i: int, x: Tensor, backwards: bool) -> Tensor:
        steps, outputs = linear(i * each, x).split(list(sizes)), []
        for step in reversed(steps) if backwards else steps:
            running = states[i] if len(step) == sequences else tuple(part[: len(step)] for part in states[i])
            state = stack.cell(step, linear(i * each + 1, running[0]), running)
            if each % 2:  # An LSTM with a projection.
                state = linear(i * each + each - 1, state[0]), state[1]
            outputs.append(state[0])
            waiting = (part[len(step) :] for part in states[i])
            states[i] = state if len(step) == sequences else tuple(map(torch.cat, zip(state, waiting)))
        for number in range(i * each + 1, (i + 1) * each):
            if backwards and maps and number in maps:
                maps[number].reverse()
        return torch.cat(outputs[::-1] if backwards else outputs)

    for layer in range(stack.layers):
        x = F.dropout(x, dropout) if layer and dropout else x
        outputs = [scan(layer * directions + direction, x, bool(direction)) for direction in range(directions)]
        x = torch.cat(outputs, -1) if stack.bidirectional else outputs[0]
    return stack.from_rows(x, sequences), *map(torch.stack, zip(*states))


def _joined(steps: list[Tensor]) -> Tensor:
    if len(steps) == 1:
        return steps[0]
    return torch.cat(steps, out=output((sum(step.shape[0] for step in steps), steps[0].shape[1]), steps[0]))


class Unrolled:
    """The graph of one layer's plain operations. It joins the model's graph only if gradients are enabled."""

    def __init__(self, node: Any) -> None:
        self.stack: RecurrentOptions = node._saved_stack
        self.is_attached, saved, count = torch.is_grad_enabled(), node.saved_tensors, self.stack.first_input
        dtype = torch.promote_types(saved[-1].dtype, torch.float32)
        with torch.enable_grad():
            own = [(t.view_as(t) if self.is_attached else t.detach()).to(dtype) for t in saved]
            self._inputs = [t if t.requires_grad else t.detach().requires_grad_() for t in own[:count]]
            self._maps: Maps = {}
            self._outputs = unroll(self.stack, self._inputs[0], tuple(self._inputs[1:]), own[count:], maps=self._maps)
        self._each = (len(saved) - count) // len(saved[1])
        self._cotangents: Sequence[Tensor | None] = ()
        self._pulled: dict[int, Tensor] = {}
        self._read: dict[int, Tensor] = {}

    def take(self, cotangents: Sequence[Tensor | None]) -> None:
        """Send columns through, unless they are the latest ones. Rules and sweeps ask in turn."""
        if len(cotangents) == len(self._cotangents) and all(a is b for a, b in zip(cotangents, self._cotangents)):
            return
        given = [(result, c.to(result.dtype)) for result, c in zip(self._outputs, cotangents) if c is not None]
        outputs, columns = zip(*given)
        # Where a cell adds its two linear maps, they have the same cotangent.
        twins = [] if self.stack.cell is gru else [number for number in self._maps if number % self._each == 1]
        maps = {number: steps for number, steps in self._maps.items() if number not in twins}
        wanted = [*map(get_gradient_edge, self._inputs), *(edge for steps in maps.values() for _, edge in steps)]
        found = [self._gradients(outputs, wanted, column) for column in zip(*columns)]
        self._cotangents, start = cotangents, len(self._inputs)
        self._pulled = {self.stack.first_input + i: torch.stack([each[i] for each in found]) for i in range(start)}
        for number, steps in maps.items():
            rows = _joined([step for each in found for step in each[start : start + len(steps)]])
            self._pulled[self.stack.first_weight + number] = rows.unflatten(0, (len(found), -1))
            start += len(steps)
        for slot in (self.stack.first_weight + number for number in twins):
            self._pulled[slot] = self._pulled[slot - 1]

    def _gradients(self, outputs: State, wanted: list[GradientEdge], column: State) -> list[Tensor]:
        options: dict[str, Any] = {"retain_graph": True, "create_graph": self.is_attached, "allow_unused": True}
        return [
            outputs[0].new_zeros(output_shape(edge.node, edge.output_nr)) if gradient is None else gradient
            for edge, gradient in zip(wanted, torch.autograd.grad(outputs, wanted, column, **options))
        ]

    def sides(self, slot: int) -> tuple[Tensor, Tensor | None]:
        """For a weight's slot: the cotangents `[V, rows, out]` and the inputs `[rows, in]`. A bias has no inputs."""
        if (number := slot - self.stack.first_weight) not in self._maps:
            return self._pulled[slot - 2], None
        if number not in self._read:
            self._read[number] = _joined([tensor for tensor, _ in self._maps[number]])
        return self._pulled[slot], self._read[number]

    def pulled(self, slot: int) -> Tensor:
        if slot < self.stack.first_weight:
            return self._pulled[slot]
        cotangents, inputs = self.sides(slot)
        return cotangents.sum(1) if inputs is None else cotangents.mT @ inputs


class Recurrence(torch.autograd.Function):
    """The identity on a fused layer's results. The layer's input, states and weights follow them as arguments."""

    saved_options = ("stack",)

    @staticmethod
    def forward(ctx: Any, stack: RecurrentOptions, *tensors: Tensor) -> State:
        ctx._saved_stack, ctx.hidden_slots, ctx.answer = stack, stack.first_input, None
        ctx.save_for_backward(*tensors[stack.first_input :])
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in tensors[: stack.first_input])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        """A pass that has unrolled the layer leaves the gradients in `answer`, by slot."""
        (answer, ctx.answer), slots = (ctx.answer, None), range(len(cotangents), len(ctx.next_functions))
        if answer is None and torch.is_grad_enabled() and any(c is not None for c in cotangents):
            unrolled = Unrolled(ctx)  # Fused kernels have no second derivative.
            unrolled.take([None if c is None else c[None] for c in cotangents])
            answer = {slot: unrolled.pulled(slot)[0] for slot in slots if ctx.needs_input_grad[1 + slot]}
        if answer is None:
            return None, *cotangents, *[None] * len(slots)
        return None, *_nothing_for_the_kernel(ctx, len(cotangents)), *map(answer.get, slots)


def _nothing_for_the_kernel(node: Any, results: int) -> list[Tensor | None]:
    """A device's kernel may not do without any cotangent. So it gets zeros, and what it makes of them is dropped."""
    cotangents: list[Tensor | None] = [None] * results
    if (device := output_device(node)).type != "cpu":

        def drop(gradients: tuple, _: tuple) -> tuple:
            handle.remove()
            return (None,) * len(gradients)

        handle = node.next_functions[1][0].register_hook(drop)
        cotangents[1] = torch.zeros(output_shape(node, 1), device=device)
    return cotangents


def unrolled(op: Any, cotangents: Sequence[Tensor | None]) -> Unrolled:
    """Return the plain graph of a live operation, with these columns sent through it."""
    op.gather()
    if (found := vars(op).get("unrolled")) is None or found.is_attached != torch.is_grad_enabled():
        found = op.unrolled = Unrolled(op.node)
    found.take(cotangents)
    return found
