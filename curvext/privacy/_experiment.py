"""Seeing whether a sample reaches another, or the model's state, by a way that carries no gradient.

The call is made again with some of the samples changed, and then with the others. An output that moves both times
depends on several samples. That needs no knowledge of the operations, so a router's sort and count pass, and its
capacity does not.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from curvext._engine import UnsupportedError, noise
from curvext.privacy._changes import Changes, Holder, changed, without_first_half
from curvext.privacy._gradient_experiment import require_gradients_apart
from curvext.privacy._rerun import Rerun, RerunOutput
from curvext.privacy._snapshot import Snapshot, first_difference

_MOST_SUSPECTS = 128
_REMEDY = "Compute it for each sample on its own, or use pieces of one sample."


class WritesData(UnsupportedError):
    """A forward pass leaves data in the model."""


class Experiment:
    """Each run begins from the state `start`. `read` has the places of the outputs that the losses read."""

    def __init__(self, rerun: Rerun, holders: Sequence[Holder], n: int, start: Snapshot, read: Sequence[int]) -> None:
        self._rerun, self._holders, self._n, self._start, self._read = rerun, holders, n, start, read
        self._name = type(rerun.module).__name__
        self._saved: dict[str, Tensor] | None = None  # What the unchanged call leaves in the state_dict.

    def run(self, has_own_derivative: bool) -> bool:
        """Refuse, or else tell whether anything could be seen. Outputs do not show a derivative made by hand."""
        plain = self._outcome({})
        if plain is None:
            self._rerun.needs_graph = True  # The model may take derivatives itself.
            plain = self._outcome({})
        if plain is None and self._n > 1:
            raise UnsupportedError(
                f"The engine repeats the call of {self._name}, with a copy of its arguments, to see that the samples "
                f"stay apart. That failed with {self._rerun.failure}. Pass arguments that can be copied and that the "
                "call does not use up, or use pieces of one sample."
            )
        if plain is None:
            return False
        self._plain, self._saved = plain, self._start.saved()
        if self._start.is_outdated():
            self._require_no_memory()
        elif self._n < 2:
            return True
        if self._n < 2 or not self._read:
            return self._first_outcome(np.ones(self._n, bool), is_huge=True) is not None
        self._require_same_without_others()
        numbers = np.arange(self._n)
        all_but_last, alternate = numbers < self._n - 1, numbers % 2 == 0
        shown = [self._require_apart(all_but_last, is_huge=True), self._require_apart(alternate, is_huge=False)]
        if has_own_derivative:
            require_gradients_apart(self._rerun, self._holders, self._n, self._start, self._read, plain.is_half)
        return any(shown)

    def _outcome(self, changes: Changes) -> RerunOutput | None:
        self._start.restore()
        outcome = self._rerun(changes)
        if outcome and self._saved is not None and (name := first_difference(self._saved, self._start.saved())):
            raise WritesData(
                f"The forward pass writes values of the data into {name}, where they get no noise. Turn that off, as "
                "with eval() or by disabling an observer, and find such values on public data."
            )
        return outcome

    def _first_outcome(self, chosen: np.ndarray, is_huge: bool) -> RerunOutput | None:
        """Make the strongest change that the model takes."""
        defining = [holder for holder in self._holders if holder.defines]
        for holders, huge in dict.fromkeys([(True, is_huge), (True, False), (False, is_huge)]):
            changes = changed(self._holders if holders else defining, self._n, chosen, huge)
            if changes and (outcome := self._outcome(changes)):
                return outcome
        return None

    def _require_no_memory(self) -> None:
        """A value that is not saved with the model can still carry one batch into the next."""
        after_the_same = self._rerun({})
        if after_the_same and self._first_outcome(np.ones(self._n, bool), is_huge=True):
            after_another = self._rerun({})
            pairs = self._pairs(after_the_same, after_another) if after_another else []
            if any(self._is_enough(self._differs(old, new)) for old, new in pairs):
                raise WritesData(
                    f"{self._name} keeps something of one batch for the next, such as a running mean or a hidden "
                    "state, so one sample changes the gradients of later ones. Reset it before each forward pass."
                )

    def _require_same_without_others(self) -> None:
        """This shows a use of the batch's size, or of a sample's place in it."""
        cut, count = without_first_half(self._holders, self._n)
        if not cut:
            return
        outcome = self._outcome(cut)
        pairs = self._pairs(self._plain, outcome) if outcome else []
        shrunk = [[i for i, (a, b) in enumerate(zip(old.shape, new.shape)) if a != b] for old, new in pairs]
        if not outcome or any(len(each) > 1 for each in shrunk):  # Some input has N rows by chance.
            self._holders = [holder for holder in self._holders if holder.defines or self._is_like_defining(holder)]
            return
        for (old, new), axes in zip(pairs, shrunk):
            if self._plain.draws is None and old.ndim == new.ndim and axes:
                old, new = old.movedim(axes[0], 0), new.movedim(axes[0], 0)
                if len(old) != self._n or len(new) != self._n - count:
                    continue
                moved = self._differs(new, old[count:], 30)
                if self._is_enough(moved) and self._has_strays(new, moved, [old], 30):
                    raise UnsupportedError(
                        f"In {self._name} a sample's result changes when another is left out, though no gradient "
                        "passes between them. Statistics of the batch do that, and so does a layer that takes the "
                        f"samples for positions, as without batch_first=True. {_REMEDY}"
                    )

    def _has_strays(self, output: Tensor, suspects: Tensor, others: list[Tensor], looser: float = 1) -> bool:
        """Tell whether a suspect row is in none of the other outputs. A model may pick and order its rows by value."""
        width = output.shape[-1] if output.ndim > 1 else 1
        if any(other.ndim > 1 and other.shape[-1] != width for other in others):
            return False
        rows, candidates = output.reshape(-1, width), torch.cat([other.reshape(-1, width) for other in others])
        places = suspects.reshape(-1, width).any(1).nonzero().flatten().flip(0)
        for place in places[:: len(places) // _MOST_SUSPECTS + 1].tolist():
            differs = self._differs(rows[place].expand_as(candidates), candidates, looser)
            if (differs.float().mean(1) > self._share).all():
                return True
        return False

    def _is_like_defining(self, holder: Holder) -> bool:
        leading = holder.tensor.shape[:2]
        is_plain = len(leading) == 2 and leading[0] != leading[1]
        return is_plain and any(other.defines and other.tensor.shape[:2] == leading for other in self._holders)

    def _require_apart(self, chosen: np.ndarray, is_huge: bool) -> bool:
        outcomes = [self._first_outcome(half, is_huge) for half in (chosen, ~chosen)]
        pairs = [self._pairs(self._plain, new) if new and new.draws == self._plain.draws else [] for new in outcomes]
        has_moved = False
        for (old, one), (_, other) in zip(*pairs):
            first, second = self._differs(old, one), self._differs(old, other)
            has_moved |= bool(first.any() or second.any())
            if self._is_enough(both := first & second) and self._has_strays(old, both, [one, other]):
                raise UnsupportedError(
                    f"In {self._name} a sample's result depends on the values of other samples, by a way that carries "
                    "no gradient. A frozen layer that attends across the batch does that, and so do statistics of the "
                    f"batch, one scale for quantizing and an expert's capacity. {_REMEDY}"
                )
        return has_moved

    def _pairs(self, old: RerunOutput, new: RerunOutput) -> list[tuple[Tensor, Tensor]]:
        is_alike = len(old.tensors) == len(new.tensors) > max(self._read, default=0)
        return [(old.tensors[place], new.tensors[place]) for place in self._read] if is_alike else []

    def _differs(self, old: Tensor, new: Tensor, looser: float = 1) -> Tensor:
        """Kernels round differently as the number of an expert's rows changes, and some add in any order."""
        if old.shape != new.shape or not old.numel():
            return torch.ones_like(old, dtype=torch.bool)
        sizes = torch.atleast_1d(old).abs().float().mean(-1, keepdim=True)
        tolerance = 0.05 if self._plain.is_half else looser * 1e-4
        change = (new - old).abs()
        return (change > tolerance * (sizes + sizes.nanmedian())) & change.isfinite()

    @property
    def _share(self) -> float:
        """In half precision rounding sends a token to another expert now and then."""
        return 0.1 if self._plain.is_half else 0.0

    def _is_enough(self, moved: Tensor) -> bool:
        return bool(moved.sum() > self._share * moved.numel())


@contextmanager
def without_zero_layers(parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    """A layer that starts at zero hides its input from the outputs, but not from its own gradient."""
    zeros = [(p, p.data) for p in parameters if p.requires_grad and not is_lazy(p) and p.numel() and not p.data.any()]
    try:
        for parameter, data in zeros:
            parameter.data = (noise(data.shape, data.dtype, data.device) - 1.5) / data.shape[-1:].numel() ** 0.5
        yield
    finally:
        for parameter, data in zeros:
            parameter.data = data
