"""`Monitor`: which steps are watched, and what is kept of them."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from curvext._engine import (
    Group,
    UnsupportedError,
    fraction,
    group_of,
    is_distributed,
    positive_integer,
    require_scaler,
    warn,
)
from curvext.monitor._recording import Recording, eagerly, wrapped_by
from curvext.monitor._sharpness import Probe, Sharpness
from curvext.monitor._statistics import Measurement, NoiseScale, Outlier
from curvext.monitor._step import WatchedStep
from curvext.privacy._stepping import GATE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CANNOT_WATCH = "The monitor cannot watch this run, which goes on without it."
NOT_PRIVATE = (
    "A monitor cannot watch private training: its numbers come from the samples' gradients without noise, so they "
    "would break the guarantee. Watch a plain run on public data."
)


class Monitor:
    """Watches steps 0, `every`, 2·`every`, ... of the optimizer. Make it before the first forward pass.

    With N samples in a step, their mean gradient ḡ and m = mean ‖gₙ‖², the noise scale is tr Σ/‖G‖², from
    tr Σ = N(m − ‖ḡ‖²)/(N − 1) and ‖G‖² = ‖ḡ‖² − tr Σ/N. A model that cannot be watched gets one warning, and trains on.

    Args:
        model: Extended or not. Pass it as you call it, with the wrappers of `torch.compile` and data parallelism.
        optimizer: Its `step` ends a step.
        every: The distance between watched steps.
        smoothing: The weight that the running averages keep at each watched step.
        hessian: `(loss_fn, data)`, as for `operators.Hessian`, to also follow the top eigenvalue on that data.
        scaler: The `GradScaler` that scales the loss. Norms are then those of the unscaled loss.
        group: The ranks whose samples make a step. By default those of `DistributedDataParallel` or `fully_shard`.
        start: The number of the next step, for a run that is resumed.
        batch_dim: As for `extend`.
        allow_coupling: As for `extract`. Batch norm in training mode needs it.

    Attributes:
        history: A dict of plain numbers for each watched step, the same on all ranks.
        outliers: For each watched step's number, up to ten samples that stand out, the largest first.

    Raises:
        UnsupportedError: If the optimizer is that of a `PrivacyEngine`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        every: int = 50,
        *,
        smoothing: float = 0.9,
        hessian: Probe | None = None,
        scaler: torch.amp.GradScaler | None = None,
        group: Group = None,
        start: int = 0,
        batch_dim: int | None = None,
        allow_coupling: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"Monitor takes a module and an optimizer, not {type(model).__name__} and {type(optimizer).__name__}."
            )
        inner = getattr(optimizer, "optimizer", optimizer)  # Accelerate's wrapper takes no hooks.
        if GATE in vars(optimizer) | vars(inner):
            raise UnsupportedError(NOT_PRIVATE)
        require_scaler(scaler)
        self.history: list[dict[str, float]] = []
        self.outliers: dict[int, list[Outlier]] = {}
        self._every: float = positive_integer("every", every)
        self._step = start
        self._model, self._group = wrapped_by(model)[-1], _group_of(model) if group is None else group
        self._scaler, self._allow_coupling = scaler if scaler and scaler.is_enabled() else None, allow_coupling
        self._noise = NoiseScale(fraction("smoothing", smoothing))
        self._sharpness = None if hessian is None else Sharpness(self._model, hessian, self._group)
        self._recording, self._has_pieces = Recording(model, batch_dim), False
        self._watched: WatchedStep | None = None
        self._said: set[str] = set()
        self._hook = inner.register_step_post_hook(self._after_step)
        weakref.finalize(self, self._recording.stop)
        if start % every == 0:
            self._begin()

    @property
    def is_watching(self) -> bool:
        """Whether the present step is watched."""
        return self._watched is not None

    def backward(
        self, loss: Tensor, ids: Sequence | Tensor | None = None, *, through: Callable[[Tensor], Any] | None = None
    ) -> None:
        """Take the place of `loss.backward()`, once for each piece of a step.

        Args:
            loss: A scalar. With a scaler, `scaler.scale(loss)`.
            ids: One for each sample, such as its index in the data set. They name the `outliers`.
            through: What to call with the loss in place of `Tensor.backward`, such as `accelerator.backward`.
        """
        self._has_pieces = True
        if self._watched is None:
            loss.backward() if through is None else through(loss)
            return
        with eagerly():  # Checkpointed layers run again.
            self._watched.add(loss, through or Tensor.backward, ids.tolist() if isinstance(ids, Tensor) else ids)

    def plot(self) -> "Figure":
        """Return a dashboard of `history`. It needs matplotlib."""
        from curvext.monitor._dashboard import dashboard

        return dashboard(self.history)

    def close(self) -> None:
        """Stop watching, and leave the model and the optimizer as they were. So does the end of a `with` block."""
        self._hook.remove()
        self._recording.stop()
        self._watched = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _after_step(self, *_: Any) -> None:
        if is_dynamo_compiling():  # The user has compiled the optimizer's step.
            torch.compiler.disable(self._after_step)()
        elif self._has_pieces:  # The hook fires again for an optimizer that calls `super().step()`.
            self._has_pieces = False
            if self._watched:
                self._finish(self._watched)
            self._step += 1
            if self._step % self._every == 0:
                self._begin()

    def _begin(self) -> None:
        try:
            self._recording.start()
        except UnsupportedError as refusal:
            self._give_up(str(refusal))
        else:
            self._watched = WatchedStep(self._model, self._scaler, self._allow_coupling)

    def _finish(self, watched: WatchedStep) -> None:
        self._watched = None
        self._recording.stop()
        measurement = watched.measure(self._group)
        if watched.failure:
            self._give_up(watched.failure)
            return
        for remark in watched.remarks:
            self._say_once(str(remark.message), remark.category)
        if measurement and (self._scaler is None or math.isfinite(measurement.mean_norm)):
            self._note(measurement)

    def _note(self, measurement: Measurement) -> None:
        spread, self.outliers[self._step] = measurement.spread()
        entry = {"step": self._step, "samples": len(measurement.norms), **spread, "norm_of_mean": measurement.mean_norm}
        if self._sharpness and math.isfinite(measurement.mean_norm):
            try:
                with eagerly():
                    entry["top_eigenvalue"] = self._sharpness()
            except Exception as error:
                self._sharpness = None
                warn(f"The monitor goes on without the top eigenvalue. {error}")
        self.history.append(entry | self._noise.update(measurement.terms))

    def _say_once(self, message: str, category: type[Warning]) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message, category)

    def _give_up(self, cause: str) -> None:
        self._every = math.inf  # The hook stays, since the optimizer is going through its hooks.
        self._recording.stop()
        warn(f"{CANNOT_WATCH} {cause}")


def _group_of(model: nn.Module) -> Group:
    for part in wrapped_by(model):
        if isinstance(part, nn.parallel.DistributedDataParallel):
            return part.process_group
    return next((group_of(p.device_mesh) for p in model.parameters() if is_distributed(p)), None)  # type: ignore[attr-defined]
