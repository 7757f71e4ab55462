"""One figure for a monitor's history."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

History = list[dict[str, float]]
_BY_LAYER = "noise_scale_smoothed/"
_MOST_LABELS, _LONGEST_LABEL = 16, 32


def dashboard(history: History) -> Figure:
    if not history:
        raise ValueError("No step has been watched yet. Call monitor.backward(loss), and then optimizer.step().")
    has_eigenvalue = any("top_eigenvalue" in entry for entry in history)
    layout = [["noise", "norms"], ["layers", "eigenvalue" if has_eigenvalue else "layers"]]
    figure, axes = plt.subplot_mosaic(layout, figsize=(11, 7), layout="constrained")  # type: ignore[arg-type]
    steps = _column(history, "step")
    _noise(axes["noise"], steps, history)
    _norms(axes["norms"], steps, history)
    _layers(axes["layers"], steps, history)
    if has_eigenvalue:
        axes["eigenvalue"].plot(steps, _column(history, "top_eigenvalue"), ".-")
        axes["eigenvalue"].set_title("Top eigenvalue of the Hessian")
    for ax in axes.values():
        ax.set_xlabel("step")
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return figure


def _column(history: History, key: str) -> np.ndarray:
    return np.array([entry.get(key, np.nan) for entry in history], float)


def _positive(history: History, key: str) -> np.ndarray:
    """A log scale has no place for an estimate that noise has made negative."""
    values = _column(history, key)
    return np.where(np.isfinite(values) & (values > 0), values, np.nan)


def _noise(ax: Axes, steps: np.ndarray, history: History) -> None:
    ax.plot(steps, _positive(history, "noise_scale"), ".", color="C0", alpha=0.4, label="one step")
    ax.plot(steps, _positive(history, "noise_scale_smoothed"), color="C0", label="smoothed")
    ax.plot(steps, _column(history, "samples"), "--", color="gray", label="samples in a step")
    ax.set(title="Gradient noise scale", ylabel="samples", yscale="log")
    ax.legend()


def _norms(ax: Axes, steps: np.ndarray, history: History) -> None:
    largest, stands_out = _positive(history, "norm_max"), _column(history, "outliers") > 0
    band = _positive(history, "norm_p10"), _positive(history, "norm_p90")
    ax.fill_between(steps, *band, alpha=0.2, label="10 to 90%")
    ax.plot(steps, _positive(history, "norm_median"), ".-", label="median")
    ax.plot(steps, largest, color="gray", linewidth=1, label="largest")
    ax.plot(steps[stands_out], largest[stands_out], ".", color="C3", label="stands out")
    ax.set(title="Norms of the samples' gradients", yscale="log" if np.isfinite(largest).any() else "linear")
    ax.legend()


def _layers(ax: Axes, steps: np.ndarray, history: History) -> None:
    keys = list(dict.fromkeys(key for entry in history for key in entry if key.startswith(_BY_LAYER)))
    values = np.stack([_positive(history, key) for key in keys])
    shown = values[np.isfinite(values)]
    low, high = np.quantile(shown, [0.02, 0.98]) if shown.size else (1, 1)
    norm = LogNorm(low, max(high, 2 * low))
    mesh = ax.pcolormesh(steps, np.arange(len(keys)), values, norm=norm, shading="nearest")
    ax.figure.colorbar(mesh, label="samples", extend="both")
    rows = range(0, len(keys), -(-len(keys) // _MOST_LABELS))
    ax.set_yticks(rows, [_short(keys[row].removeprefix(_BY_LAYER)) for row in rows], fontsize=8, parse_math=False)
    ax.set(title="Smoothed noise scale by layer (gray: no estimate)", ylabel="layer", facecolor="0.85")
    ax.invert_yaxis()


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_LABEL else "…" + name[1 - _LONGEST_LABEL :]
