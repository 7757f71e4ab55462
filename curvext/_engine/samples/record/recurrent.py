"""Calls of recurrent layers and cells, rewritten so that their linear maps can be found."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from curvext._engine.base.torch.state import has_dual_tensors
from curvext._engine.base.torch.tensors import onednn_is_enabled
from curvext._engine.graph import recurrence
from curvext._engine.graph.recurrence import Cell, Recurrence, RecurrentOptions, State, unroll

_NAMES = "lstm", "gru", "rnn_tanh", "rnn_relu"
_LAYERS: dict[Callable, Cell] = {getattr(torch, name): getattr(recurrence, name) for name in _NAMES}
_CELLS: dict[Callable, Cell] = {torch.lstm_cell: recurrence.lstm, torch.gru_cell: recurrence.gru}


def _as_state(initial: Tensor | Sequence[Tensor]) -> State:
    return (initial,) if isinstance(initial, Tensor) else tuple(initial)


def _layer(func: Callable, args: tuple) -> Callable | None:
    if len(args) != 9 or not torch.is_grad_enabled():
        return None
    is_packed, x = not isinstance(args[3], bool), args[0]
    initial, weights, has_biases, layers, dropout, training, bidirectional = args[1 + is_packed : 8 + is_packed]
    initial, dropout = _as_state(initial), dropout if training and layers > 1 else 0
    # On a CPU, torch itself runs packed sequences as plain operations.
    if not any(t.requires_grad for t in (x, *initial, *weights)) or (is_packed and x.is_cpu) or not x.numel():
        return None
    sizes = tuple(args[1].tolist()) if is_packed else None
    stack = RecurrentOptions(_LAYERS[func], has_biases, layers, bidirectional, not is_packed and args[8], sizes)
    is_fused = not x.is_cpu or (func is torch.lstm and x.dtype != torch.float64 and onednn_is_enabled())
    # A kernel's dropout cannot be drawn again. Unrolled, the backward direction would meet its steps in reverse.
    if dropout or has_dual_tensors() or not (is_fused or bidirectional):
        return lambda *_: unroll(stack, x, initial, weights, dropout)
    # cuDNN has a backward pass in training mode only, which without dropout is the same.
    trained = *args[: 5 + is_packed], 0.0, True, *args[7 + is_packed :]
    return lambda *_: Recurrence.apply(stack, *func(*trained), x, *initial, *weights)


def _step(cell: Cell, x: Tensor, state: Any, weight: Tensor, state_weight: Tensor, *biases: Tensor | None) -> Any:
    bias, state_bias = (*biases, None, None)[:2]
    found = cell(F.linear(x, weight, bias), F.linear(_as_state(state)[0], state_weight, state_bias), _as_state(state))
    return found[0] if isinstance(state, Tensor) else found


def _cell(func: Callable, args: tuple) -> Callable | None:
    """On a device the biases go into a fused kernel."""
    return partial(_step, _CELLS[func]) if len(args) == 6 and not args[0].is_cpu and torch.is_grad_enabled() else None


UNFUSED = {**dict.fromkeys(_LAYERS, _layer), **dict.fromkeys(_CELLS, _cell)}
