"""DP-SGD for any model and any `torch.optim` optimizer."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from curvext._engine import (
    Group,
    InputError,
    Run,
    UnsupportedError,
    extend,
    gather,
    is_tracing,
    modules_of,
    placement_of,
    positive_integer,
    warn,
)
from curvext.privacy._accounting import (
    ACCOUNTANTS,
    History,
    epsilon_spent,
    from_state,
    is_far_above,
    noise_for,
    steps_in,
    to_state,
    with_step,
)
from curvext.privacy._clipping import CLIPPINGS, clipped_gradient, clipped_sums
from curvext.privacy._compiled import CompiledPiece
from curvext.privacy._factors import FactorHistory, factors_of
from curvext.privacy._loader import sample_rate
from curvext.privacy._loss_tape import end_tape, origin_of
from curvext.privacy._noise import noisy_means
from curvext.privacy._randomness import fresh_secret, require_generator, stream
from curvext.privacy._separation import require_no_side_channel
from curvext.privacy._shards import group_around, group_of, local, stored_parameters, unwrapped
from curvext.privacy._stepping import Gate
from curvext.privacy._watcher import Watcher


class PrivacyEngine:
    """Makes each `optimizer.step()` see `.grad` = (Σₙ clip(gₙ) + noise) / batch_size, and counts the privacy spent.

    Call `engine.backward(losses)` in place of `loss.backward()`, for each piece of a batch. The sum runs over all
    pieces since the last step, on all ranks. The noise has deviation noise_multiplier · max_norm.

    Args:
        model: It is extended. Make the engine before the first forward pass.
        optimizer: Of the model's parameters. A later engine for the same optimizer replaces this one, and takes over
            the privacy spent.
        max_norm: The most that one sample adds to the sum, as a norm over all trainable parameters. It may be changed
            between steps, as an attribute.
        batch_size: The expected number of samples in a step, over all ranks.
        dataset_size: The number of samples that batches are drawn from, by Poisson sampling.
        noise_multiplier: Give this, or else `epsilon`, `delta` and `steps`. It may be changed between steps, as an
            attribute.
        epsilon: The budget from which the noise is found.
        delta: Of that budget, and the default of `epsilon()`.
        steps: The number of steps that the budget is for. One more gives a warning.
        clipping: `"flat"` is gₙ · min(1, max_norm / ‖gₙ‖). `"per_layer"` does that to each of the L trainable
            parameters, with max_norm / √L. `"automatic"` is gₙ · max_norm / (‖gₙ‖ + 0.01).
        generator: Makes the noise and the model's own draws repeatable, so its seed must stay secret. By default the
            operating system seeds them, whatever `torch.manual_seed` was given.
        group: The ranks that share each batch. It defaults to those of a `DistributedDataParallel` or sharded model.
        accountant: From `dp-accounting`: `"pld"` gives the smaller epsilon, and `"rdp"` is quicker.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        max_norm: float,
        batch_size: float,
        dataset_size: int,
        noise_multiplier: float | None = None,
        epsilon: float | None = None,
        delta: float | None = None,
        steps: int | None = None,
        clipping: Literal["flat", "per_layer", "automatic"] = "flat",
        generator: torch.Generator | None = None,
        group: Group = None,
        accountant: Literal["pld", "rdp"] = "pld",
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"PrivacyEngine takes the model itself, not a {type(model).__name__}.")
        require_generator(generator)
        self._max_norm, self._generator = _number("max_norm", max_norm), generator
        self._rate, self._batch_size = sample_rate(batch_size, dataset_size), float(batch_size)
        self._clipping = _choice("clipping", clipping, CLIPPINGS)
        self._accountant = _choice("accountant", accountant, ACCOUNTANTS)
        self._budget = None if epsilon is None else _number("epsilon", epsilon)
        self._delta = None if delta is None else _number("delta", delta, below=1)
        self._planned = self._last_step = None if steps is None else positive_integer("steps", steps)
        self._history: History = ()
        self._sums: dict[Tensor, Tensor] = {}
        self._count, self._factors = 0, FactorHistory()
        if (noise_multiplier is None) == (epsilon is None) or (epsilon is not None and None in (delta, steps)):
            raise ValueError("Give either noise_multiplier, or else all of epsilon, delta and steps.")
        noise = self._noise_for_the_rest() if noise_multiplier is None else noise_multiplier
        self._noise_multiplier = _number("noise_multiplier", noise, may_be_zero=True)
        self._group = group_of(model) if group is None else group
        self._model, self._seeks_group = unwrapped(model), True
        self._gate, earlier = Gate.before(optimizer, self._model, self._release)
        source = stream(fresh_secret(generator), "forward", _rank())
        self._watcher = Watcher(extend(self._model), source, has_secret=self._noise_multiplier > 0)
        if earlier is not None:
            self.load_state_dict(earlier.__self__.state_dict())  # type: ignore[attr-defined]

    @property
    def max_norm(self) -> float:
        """The most that one sample adds to the sum."""
        return self._max_norm

    @max_norm.setter
    def max_norm(self, value: float) -> None:
        value = _number("max_norm", value)
        if self._sums and value != self._max_norm:
            raise UnsupportedError(
                "Pieces of this batch have been clipped already, and the noise must fit them. Set max_norm after the "
                "step, or after discard()."
            )
        self._max_norm = value

    @property
    def noise_multiplier(self) -> float:
        """The deviation of the noise in the next step, as a multiple of `max_norm`."""
        return self._noise_multiplier

    @noise_multiplier.setter
    def noise_multiplier(self, value: float) -> None:
        self._noise_multiplier = _number("noise_multiplier", value, may_be_zero=True)
        self._watcher.has_secret = self._noise_multiplier > 0

    def backward(self, losses: Tensor) -> None:
        """Add the clipped gradients of some samples to the batch. `.grad` is left alone, and an error adds nothing.

        Args:
            losses: `[N]`, one for each sample of the forward pass. None may depend on another sample, not even
                through a divisor. A sample whose gradient is not finite adds zero.
        """
        self._add(self._clip(losses), len(losses))

    def discard(self) -> None:
        """Drop the pieces of the present batch, so that it can be run again from its start. No privacy is spent."""
        self._sums, self._count = {}, 0

    def compile(self, loss_fn: Callable[[Any, Any], Tensor], **options: Any) -> Callable[[Any, Any], Tensor]:
        """Return `backward(inputs, targets)`: `self.backward(loss_fn(model(inputs), targets))` as compiled code.

        It returns the detached losses, `[N]`. Pieces of the largest size so far are compiled from their second time,
        and smaller ones run eagerly. All else is as for `compile_step`.

        Args:
            loss_fn: `loss_fn(output, targets)` is one loss for each sample.
            **options: For `torch.compile`.
        """
        if not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function of the output and the targets, not {loss_fn!r}.")
        piece = CompiledPiece(self._model, loss_fn, self._clip, self._add, options)

        def backward(inputs: Any, targets: Any = None) -> Tensor:
            with self._watcher.secretly({next(self._model.parameters()).device}):
                losses = piece(inputs, targets)
            self._count += len(losses)
            return losses

        return backward

    def epsilon(self, delta: float | None = None) -> float:
        """Return the ε for which all steps so far are (ε, δ)-private against adding or removing one sample.

        It assumes Poisson sampling at the rate batch_size / dataset_size, and needs `dp-accounting`.
        """
        if delta is None and self._delta is None:
            raise ValueError("Give delta, here or to the engine. It should be well below 1 / dataset_size.")
        delta = _number("delta", self._delta if delta is None else delta, below=1)
        return epsilon_spent(self._history, delta, self._accountant)

    def state_dict(self) -> dict[str, Any]:
        """Return the privacy spent, as plain numbers. It holds no seed and nothing of a batch."""
        return to_state(self._history)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state_dict` of this or any earlier release. Its steps count with their own settings.

        If those differ from this engine's and it has a budget, the noise is found anew for the steps that are left.
        """
        self._history, self._last_step = from_state(state), self._planned
        taken, settings = steps_in(self._history), {phase[:2] for phase in self._history}
        if self._budget and self._planned and settings - {(self._rate, self.noise_multiplier)}:
            if taken < self._planned and self.epsilon() < 0.99 * self._budget:
                self.noise_multiplier = self._noise_for_the_rest()
            else:
                self._last_step = taken

    def _noise_for_the_rest(self) -> float:
        assert self._budget and self._delta and self._planned
        left = self._planned - steps_in(self._history)
        return noise_for(self._budget, self._delta, self._rate, left, self._accountant, self._history)

    def _trainable(self, modules: Sequence[nn.Module] = ()) -> list[Tensor]:
        return [parameter for parameter in stored_parameters(self._model, modules) if parameter.requires_grad]

    def _clip(self, losses: Tensor) -> dict[Tensor, Tensor]:
        if origin := origin_of(losses):
            end_tape(origin)
        _require_vector(losses)
        modules = modules_of([self._model])
        require_no_side_channel(self._model, len(losses), modules)
        graphs = []

        def look(run: Run) -> None:
            graphs.append(run.graph)
            if run.n > 1 and not is_tracing():
                self._factors.require_unchanged(factors_of(run.graph, run.plan), steps_in(self._history))
                if origin:
                    self._watcher.after_model.require_apart(origin, run.graph)

        if not losses.requires_grad:
            return {}
        with _advice_on_memory():
            sums = clipped_sums(losses, self._trainable(modules), self._clipping, self._max_norm, look)
        self._watcher.settle(graphs[0].calls, graphs[0].nodes)
        return sums

    def _backward_one(self, terms: Iterable[Tensor]) -> None:
        """For a caller that knows all the terms to come from one sample. Nothing then needs to be kept apart."""
        require_no_side_channel(self._model, 1)

        def settled() -> Iterator[Tensor]:
            for term in terms:
                yield term
                self._watcher.settle(None)

        self._add(clipped_gradient(settled(), self._trainable(), self._clipping, self._max_norm), 1)

    def _backward_nothing(self, losses: Tensor) -> None:
        """Take part in the other ranks' backward pass."""
        self._add(self._clip(losses * 0))

    @torch.no_grad()
    def _add(self, sums: dict[Tensor, Tensor], count: int = 0) -> None:
        if self._gate.release != self._release:
            raise UnsupportedError("A later PrivacyEngine has taken over this engine's optimizer. Use that one.")
        again = [p for p, total in sums.items() if self._sums.setdefault(p, total) is not total]
        if again:
            torch._foreach_add_([local(self._sums[p]) for p in again], [local(sums[p]) for p in again])
        self._count += count

    def _require_likely_count(self) -> None:
        count = sum(gather(self._count, self._group)) if self.noise_multiplier else 0
        if is_far_above(count, self._batch_size):
            raise UnsupportedError(
                f"This step has far more samples than batch_size={self._batch_size:g}, so epsilon would be too low. "
                "batch_size is the expected number in a whole step, over all pieces and ranks: give the engine and the "
                "loader the same. A term on public data belongs in optimizer.register_step_pre_hook, and discard() "
                "drops this batch."
            )

    def _release(self, parameters: list[Tensor]) -> Mapping[Tensor, Tensor]:
        if self._group is None and self._seeks_group:  # Frameworks wrap the model after the engine was made.
            self._group, self._seeks_group = group_of(self._model) or group_around(self._model), False
        self._require_likely_count()
        taken = steps_in(self._history)
        if self._last_step is not None and taken >= self._last_step:
            self._last_step = None
            warn(f"The privacy budget is used up after {taken} steps, and this step goes beyond it. See epsilon().")
        source = stream(fresh_secret(self._generator), "noise", _rank(), taken)
        sums, self._sums, self._count = self._sums, {}, 0
        self._history = with_step(self._history, self._rate, self.noise_multiplier)
        deviation = self.noise_multiplier * self._max_norm
        self._gate.announce_noise(deviation / self._batch_size)
        shards_on = None if self._group is None else placement_of([self._model]).device
        return noisy_means(parameters, sums, deviation, self._batch_size, source, self._group, shards_on)


def _rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


@contextmanager
def _advice_on_memory() -> Iterator[None]:
    """The advice for an ordinary backward pass would add the earlier pieces twice."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error.__cause__, MemoryError | RuntimeError) or "zero_grad()" not in str(error):
            raise
        raise type(error)(
            f"{error.__cause__}\nMemory ran out, and this piece has added nothing. The earlier ones are kept: give "
            "this one again in smaller pieces, or call engine.discard() and begin the batch again."
        ) from error.__cause__


def _require_vector(losses: Tensor) -> None:
    if not isinstance(losses, Tensor):
        raise TypeError(f"backward takes a tensor with one loss for each sample, not a {type(losses).__name__}.")
    if losses.ndim == 0:
        raise InputError(
            "backward takes one loss for each sample, [N], not a scalar: a mean over the batch or its tokens lets one "
            "sample rescale all the others. Use reduction='none', and reduce within each sample."
        )
    if losses.ndim > 1:
        raise InputError(
            f"backward takes one loss for each sample, [N], not {list(losses.shape)}. Reduce within each sample, as "
            "with losses.flatten(1).sum(1)."
        )
    if len(losses) and not losses.requires_grad:
        raise UnsupportedError("The losses have no graph. Compute them outside no_grad(), with a trainable parameter.")


def _number(name: str, value: Any, below: float = math.inf, may_be_zero: bool = False) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not 0 <= float(value) < below
        or not (value or may_be_zero)
    ):
        bounds = ("at least 0" if may_be_zero else "above 0") + (f" and below {below}" if below < math.inf else "")
        raise ValueError(f"{name} must be a finite number {bounds}, not {value!r}.")
    return float(value)


def _choice(name: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value
