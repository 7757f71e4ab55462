"""The time ratios as one picture: a panel per workload, a row per quantity, a mark per library."""

from itertools import groupby
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullLocator

from benchmarks.contenders import CONTENDERS
from benchmarks.quantities import QUANTITIES
from benchmarks.record import Record, Row

# Shapes as well as colours, for readers who cannot tell the colours apart.
PEER_STYLE = {"markersize": 7, "markerfacecolor": "none", "markeredgewidth": 1.5}
STYLES = {
    "curvext": {"marker": "o", "color": "#d55e00", "markersize": 8},
    "curvext_compiled": {"marker": "*", "color": "#d55e00", "markersize": 11},
    "backpack": {"marker": "s", "color": "#0072b2", **PEER_STYLE},
    "opacus": {"marker": "^", "color": "#009e73", **PEER_STYLE},
    "ghost": {"marker": "v", "color": "#56b4e9", **PEER_STYLE},
    "vmap": {"marker": "D", "color": "#444444", **PEER_STYLE},
    "vmap_compiled": {"marker": "+", "color": "#444444", **PEER_STYLE},
    "jvp": {"marker": ">", "color": "#444444", **PEER_STYLE},
    "curvlinops": {"marker": "p", "color": "#e69f00", **PEER_STYLE},
    "asdl": {"marker": "X", "color": "#cc79a7", **PEER_STYLE},
}


def draw(record: Record, path: Path) -> None:
    timed = [row for row in record.rows() if any("ratio" in cell for cell in row.cells.values())]
    panels = [list(rows) for _, rows in groupby(timed, lambda row: row.workload)]
    heights = [max(map(len, panels[start : start + 2])) for start in range(0, len(panels), 2)] or [1]
    figure = Figure(figsize=(11, 1.2 + 0.24 * sum(heights) + 0.75 * len(heights)), layout="constrained")
    figure.get_layout_engine().set(h_pad=0.12, w_pad=0.12)
    grid = figure.add_gridspec(len(heights), 2, height_ratios=heights)
    for index, rows in enumerate(panels):
        _fill(figure.add_subplot(grid[index]), rows)
    marks = [Line2D([], [], linestyle="", label=c.label, **STYLES[name]) for name, c in CONTENDERS.items()]
    figure.legend(handles=marks, loc="outside upper center", ncols=5, frameon=False)
    figure.supxlabel(
        "Time as a multiple of a plain step; left is faster. A library that fails or lacks a quantity has no mark.",
        fontsize="medium",
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def _fill(panel: Axes, rows: list[Row]) -> None:
    panel.set_title(rows[0].workload, loc="left")
    for height, row in enumerate(rows):
        for name, cell in row.cells.items():
            if "ratio" in cell:
                panel.plot(cell["ratio"], height, **STYLES[name])
    panel.axvline(1, color="grey", linewidth=1)
    panel.set_xscale("log")
    longest = max(panel.get_xlim()[1], 3.2)
    panel.set_xlim(right=longest)
    ticks = (1,) if longest > 400 else (1, 2, 5) if longest > 40 else (1, 2, 3, 5)
    panel.xaxis.set(major_locator=LogLocator(subs=ticks), minor_locator=NullLocator())
    panel.xaxis.set_major_formatter("{x:g}×")
    panel.set_yticks(range(len(rows)), [QUANTITIES[row.quantity].label for row in rows])
    panel.set_ylim(len(rows) - 0.5, -0.5)
    panel.grid(color="0.92")
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)
