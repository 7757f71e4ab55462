"""The time ratios as one picture: a panel per workload, a row per quantity, a mark per library."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullLocator

from benchmarks.contenders import CONTENDERS
from benchmarks.quantities import QUANTITIES
from benchmarks.record import Cell, Record

# Shapes as well as colours, for readers who cannot tell the colours apart.
PEER_STYLE = {"markersize": 7, "markerfacecolor": "none", "markeredgewidth": 1.5}
STYLES = {
    "curvext": {"marker": "o", "color": "#d55e00", "markersize": 8},
    "backpack": {"marker": "s", "color": "#0072b2", **PEER_STYLE},
    "opacus": {"marker": "^", "color": "#009e73", **PEER_STYLE},
    "ghost": {"marker": "v", "color": "#56b4e9", **PEER_STYLE},
    "vmap": {"marker": "D", "color": "#444444", **PEER_STYLE},
    "curvlinops": {"marker": "p", "color": "#e69f00", **PEER_STYLE},
    "asdl": {"marker": "X", "color": "#cc79a7", **PEER_STYLE},
}


def draw(record: Record, path: Path) -> None:
    workloads = record.workloads()
    lines = math.ceil(len(workloads) / 2)
    figure = Figure(figsize=(11, 1 + 3 * lines), layout="constrained")
    figure.get_layout_engine().set(h_pad=0.12, w_pad=0.12)
    for index, workload in enumerate(workloads, 1):
        panel = figure.add_subplot(lines, 2, index)
        panel.set_title(f"{workload} (plain step: {record.get(workload)['seconds'] * 1e3:.0f} ms)", loc="left")
        _fill(panel, record.rows(workload))
    marks = [Line2D([], [], linestyle="", label=c.label, **STYLES[name]) for name, c in CONTENDERS.items()]
    figure.legend(handles=marks, loc="outside upper center", ncols=len(marks), frameon=False)
    figure.supxlabel(
        "Time as a multiple of a plain step; left is faster. A library that fails or lacks a quantity has no mark.",
        fontsize="medium",
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _fill(panel: Axes, rows: dict[str, dict[str, Cell]]) -> None:
    for height, row in enumerate(rows.values()):
        for name, cell in row.items():
            if "ratio" in cell:
                panel.plot(cell["ratio"], height, **STYLES[name])
    panel.axvline(1, color="grey", linewidth=1)
    panel.set_xscale("log")
    ticks = (1, 2, 5) if panel.get_xlim()[1] > 40 else (1, 2, 3, 5)
    panel.xaxis.set(major_locator=LogLocator(subs=ticks), minor_locator=NullLocator())
    panel.xaxis.set_major_formatter("{x:g}×")
    panel.set_yticks(range(len(rows)), [QUANTITIES[quantity].label for quantity in rows])
    panel.set_ylim(len(rows) - 0.5, -0.5)
    panel.grid(color="0.92")
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)
