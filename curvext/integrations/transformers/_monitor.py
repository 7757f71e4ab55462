"""`MonitorCallback`."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from curvext._engine import UnsupportedError, positive_integer, samples, warn
from curvext.integrations.transformers._rows import IGNORED
from curvext.integrations.transformers._trainer import PrivateTrainer
from curvext.monitor import Monitor
from curvext.monitor._monitor import CANNOT_WATCH, NOT_PRIVATE

_TRAINERS_OF_PAIRS = {"DPOTrainer", "RewardTrainer"}  # Their batches hold the chosen rows, then the rejected ones.


class MonitorCallback(TrainerCallback):
    """Runs a `Monitor` in a `Trainer`, or in one of TRL's, and logs each watched step when it has ended.

    A sample is a row of the batch, a document in a packed row, or a preference pair.

    Args:
        every: The distance between watched steps.
        layers: Whether to log each layer's noise scale too. The monitor's `history` always has them.
        **options: For `Monitor`. The scaler, the ranks and the step to resume at come from the trainer.

    Attributes:
        monitor: That of the latest run. An outlier's `id` is the list of its `input_ids`.

    Raises:
        UnsupportedError: In a private trainer.
    """

    def __init__(self, every: int = 50, *, layers: bool = False, **options: Any) -> None:
        inspect.signature(Monitor).bind(None, None, every, **options)
        self._every, self._layers, self._options = positive_integer("every", every), layers, options
        self.monitor: Monitor | None = None
        self._undo, self._logged, self._has_seen_a_pass = ExitStack(), 0, False
        self._ids: list | None = None

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        _calling_trainer()

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        self._undo.close()  # An earlier run may have ended in an error.
        trainer, self.monitor, self._logged, self._has_seen_a_pass = _calling_trainer(), None, 0, False
        if trainer.is_deepspeed_enabled:
            warn(f"{CANNOT_WATCH} DeepSpeed runs the backward pass and the step itself.")
            return
        options = {"scaler": trainer.accelerator.scaler, "start": state.global_step} | self._options
        monitor = self.monitor = Monitor(trainer.model_wrapped, kwargs["optimizer"], self._every, **options)
        has_pairs = any(kind.__name__ in _TRAINERS_OF_PAIRS for kind in type(trainer).__mro__)
        compute_loss = partial(self._compute_loss, monitor, trainer.compute_loss, has_pairs)
        backward = partial(self._backward, monitor, trainer.accelerator.backward)
        self._undo.enter_context(monitor)
        self._undo.enter_context(patch.object(trainer, "compute_loss", compute_loss))
        self._undo.enter_context(patch.object(trainer.accelerator, "backward", backward))

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self.monitor and not self._has_seen_a_pass:
            self._undo.close()
            self.monitor = None
            warn(f"{CANNOT_WATCH} The trainer's step does not call accelerator.backward.")
        if self.monitor is None or len(self.monitor.history) == self._logged:
            return
        entry, self._logged = self.monitor.history[-1], len(self.monitor.history)
        logs = {key: value for key, value in entry.items() if key != "step" and (self._layers or "/" not in key)}
        # The trainer's own entry is still to come, and TRL's `log` would spend its running metrics on this one.
        is_due = control.should_log
        Trainer.log(_calling_trainer(), logs)
        control.should_log = is_due

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._undo.close()

    def _compute_loss(
        self, monitor: Monitor, compute: Callable, has_pairs: bool, model: nn.Module, inputs: Any, *args: Any, **kw: Any
    ) -> Any:
        tokens = inputs.get("input_ids") if monitor.is_watching and isinstance(inputs, Mapping) else None
        if not isinstance(tokens, Tensor) or not tokens.numel() or not torch.is_grad_enabled():
            return compute(model, inputs, *args, **kw)
        owners = torch.arange(len(tokens)) % max(len(tokens) // 2, 1) if has_pairs else _documents(tokens, inputs)
        on_host = tokens.cpu()
        if owners is None:
            self._ids = on_host.tolist()
        else:
            self._ids = [on_host[owners == sample].tolist() for sample in range(int(owners.max()) + 1)]
        with nullcontext() if owners is None else samples(tokens, owners):
            return compute(model, inputs, *args, **kw)

    def _backward(self, monitor: Monitor, backward: Callable, loss: Tensor, **kwargs: Any) -> None:
        ids, self._ids, self._has_seen_a_pass = self._ids, None, True
        monitor.backward(loss, ids, through=partial(backward, **kwargs))


def _documents(tokens: Tensor, inputs: Mapping[str, Any]) -> Tensor | None:
    """Return each token's document, if rows are packed. Padding joins the one before it."""
    positions = inputs.get("position_ids")
    if inputs.get("attention_mask") is not None or positions is None or positions.shape != tokens.shape:
        return None
    starts = ((positions == 0) & (positions.roll(-1, -1) == 1)).cpu()
    if (labels := inputs.get("labels")) is not None and labels.shape == tokens.shape:
        starts &= (labels != IGNORED).cpu().flip(-1).cumsum(-1).flip(-1) > 0  # No label follows in padding.
    starts[..., 0] = True
    return starts.flatten().cumsum(0).view_as(starts) - 1 if starts.sum() > len(tokens) else None


def _calling_trainer() -> Trainer:
    """A callback is not handed its trainer, but no event of its own sees the loss or can add to all loggers."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    trainer = next(caller for caller in callers if isinstance(caller, Trainer))
    if isinstance(trainer, PrivateTrainer):
        raise UnsupportedError(NOT_PRIVATE)
    return trainer
