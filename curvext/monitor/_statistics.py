"""From the norms of a step's gradients to the numbers that are reported."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

_FENCE = 3  # Interquartile ranges above the upper quartile: Tukey's "far out".
_MOST_OUTLIERS = 10


class Outlier(NamedTuple):
    """A sample whose gradient stands out.

    Attributes:
        position: Among the step's samples: the pieces of rank 0 in order, then those of rank 1, and so on.
        norm: ‖gₙ‖.
        id: Its entry in the `ids` of its piece, or None.
    """

    position: int
    norm: float
    id: Any


class Piece(NamedTuple):
    """`squares`, `[len(names), n]`, has ‖gₙ‖² within each parameter."""

    names: list[str]
    squares: np.ndarray
    ids: Sequence | None


class Measurement:
    """One step, over all pieces and ranks.

    Attributes:
        norms: ‖gₙ‖, `[N]`.
        terms: tr Σ and ‖G‖², for the whole model under "", and for each layer under a slash and its name.
    """

    def __init__(self, pieces: list[Piece], squared_sums: Mapping[str, float]) -> None:
        self._pieces = pieces
        self.norms = np.sqrt(np.concatenate([piece.squares.sum(0) for piece in pieces]))
        squares: dict[str, float] = defaultdict(float)
        for piece in pieces:
            for name, square in zip(piece.names, piece.squares.sum(1).tolist()):
                squares[name] += square
        layers: dict[str, int] = {}
        rows = [layers.setdefault(name.rpartition(".")[0] or name, len(layers)) for name in squares]
        n = len(self.norms)
        mean_square = np.bincount(rows, list(squares.values())) / n
        squared_mean = np.bincount(rows, [squared_sums[name] for name in squares]) / n**2
        with np.errstate(all="ignore"):
            trace = (mean_square - squared_mean) * (n / (n - 1) if n > 1 else np.nan)
            terms = np.stack([trace, squared_mean - trace / n], 1)
            self.terms = {"": terms.sum(0)} | {f"/{layer}": row for layer, row in zip(layers, terms)}
        self.mean_norm = float(np.sqrt(squared_mean.sum()))

    def spread(self) -> tuple[dict[str, float], list[Outlier]]:
        """Return the quantiles of the norms, and the largest that stand out. One that is not finite always does."""
        is_finite = np.isfinite(self.norms)
        finite = self.norms[is_finite] if is_finite.any() else [np.nan]
        low, lower, median, upper, high = np.quantile(finite, [0.1, 0.25, 0.5, 0.75, 0.9]).tolist()
        fence = max(upper + _FENCE * (upper - lower), 2 * median)  # Equal norms leave no range.
        (far,) = np.nonzero(~is_finite | (self.norms > fence))
        largest = far[np.argsort(self.norms[far])[::-1][:_MOST_OUTLIERS]].tolist()
        ids = [each for piece in self._pieces for each in _ids_of(piece)]
        numbers = {"norm_p10": low, "norm_median": median, "norm_p90": high, "norm_max": float(self.norms.max())}
        return numbers | {"outliers": len(far)}, [Outlier(n, float(self.norms[n]), ids[n]) for n in largest]


def _ids_of(piece: Piece) -> Sequence:
    count = piece.squares.shape[1]
    return piece.ids if piece.ids is not None and len(piece.ids) == count else [None] * count


class NoiseScale:
    """tr Σ/‖G‖². Both are unbiased but their ratio is not, so they are smoothed apart."""

    def __init__(self, smoothing: float) -> None:
        self._smoothing = smoothing
        self._averages: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))

    @np.errstate(all="ignore")
    def update(self, terms: Mapping[str, np.ndarray]) -> dict[str, float]:
        numbers = {}
        for layer, pair in terms.items():
            if np.isfinite(terms[""]).all():
                self._averages[layer] = self._smoothing * self._averages[layer] + pair
            trace, signal = self._averages[layer]
            numbers[f"noise_scale{layer}"] = float(pair[0] / pair[1])
            numbers[f"noise_scale_smoothed{layer}"] = float(trace / signal)
        return numbers
