"""Recurrent layers from plain operations. The fused kernels hide their linear maps from the graph."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

State = tuple[Tensor, ...]
Cell = Callable[[Tensor, Tensor, State], State]  # From the input's and the state's linear maps to the next state.


def _lstm(from_input: Tensor, from_state: Tensor, state: State) -> State:
    write, forget, candidate, read = (from_input + from_state).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
    return read.sigmoid() * memory.tanh(), memory


def _gru(from_input: Tensor, from_state: Tensor, state: State) -> State:
    (input_reset, input_update, input_new), (reset, update, new) = from_input.chunk(3, -1), from_state.chunk(3, -1)
    candidate = (input_new + (input_reset + reset).sigmoid() * new).tanh()
    return (candidate + (input_update + update).sigmoid() * (state[0] - candidate),)


def _scan(
    cell: Cell, inputs: Tensor, state: State, weights: Sequence[Tensor], has_biases: bool, backwards: bool
) -> tuple[Tensor, State]:
    input_bias, state_bias = weights[2:4] if has_biases else (None, None)
    steps, outputs = F.linear(inputs, weights[0], input_bias).unbind(), []
    for step in reversed(steps) if backwards else steps:
        state = cell(step, F.linear(state[0], weights[1], state_bias), state)
        if len(weights) % 2:  # An LSTM with a projection.
            state = F.linear(state[0], weights[-1]), state[1]
        outputs.append(state[0])
    return torch.stack(outputs[::-1] if backwards else outputs), state


def _run(
    cell: Cell,
    inputs: Tensor,
    initial: Tensor | State,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> State:
    directions = 1 + bidirectional
    each = len(weights) // (layers * directions)
    states = list(zip(*(part.unbind() for part in ([initial] if isinstance(initial, Tensor) else initial))))
    x = inputs.transpose(0, 1).contiguous() if batch_first else inputs
    for layer in range(layers):
        x, outputs = F.dropout(x, dropout, training) if layer else x, []
        for i in range(layer * directions, (layer + 1) * directions):
            own = weights[i * each : (i + 1) * each]
            output, states[i] = _scan(cell, x, states[i], own, has_biases, backwards=bool(i % directions))
            outputs.append(output)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*states))


_CELLS: dict[Callable, Cell] = {
    torch.lstm: _lstm,
    torch.gru: _gru,
    torch.rnn_tanh: lambda from_input, from_state, state: ((from_input + from_state).tanh(),),
    torch.rnn_relu: lambda from_input, from_state, state: ((from_input + from_state).relu(),),
}


def unfused(func: Callable, args: tuple) -> Callable:
    """Return what to call in place of a torch function. Packed sequences, frozen layers and the rest stay."""
    if func not in _CELLS or len(args) != 9 or not isinstance(args[3], bool) or not torch.is_grad_enabled():
        return func
    return partial(_run, _CELLS[func]) if any(weight.requires_grad for weight in args[2]) else func
