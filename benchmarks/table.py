"""The results as Markdown, and their place in the page."""

from collections import defaultdict
from itertools import groupby
from pathlib import Path
from textwrap import shorten

from benchmarks.contenders import CONTENDERS
from benchmarks.quantities import GROUPS, QUANTITIES, Group
from benchmarks.record import Cell, Record, Row
from benchmarks.score import MEASURES, Contest, contests

START, END = "<!-- results: start -->", "<!-- results: end -->"
MARKS = {"time": "▼", "memory": "▽"}


def fill_page(page: Path, markdown: str) -> None:
    before, _, rest = page.read_text().partition(START)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{page} needs the comments {START} and {END}, in this order.")
    page.write_text(f"{before}{START}\n\n{markdown}\n\n{END}{after}")


def render(record: Record, chart: str) -> str:
    """`chart` is the path of the picture as seen from the page."""
    rows = record.rows()
    sections = [
        f"Hardware: {record.machine}",
        summary(rows),
        f"![Time of each library as a multiple of a plain step]({chart})",
    ]
    for measure in MEASURES:
        if lost := [c for row in rows for c in contests(row) if c.measure == measure and c.is_lost]:
            sections += [f"### Where a peer needs less {measure}", _losses(lost)]
    for group in GROUPS:
        if members := [row for row in rows if QUANTITIES[row.quantity].group == group]:
            sections += [f"### {group.title}", _table(record, group, members)]
    if failures := _failures(rows):
        sections += ["### Failures", failures]
    return "\n\n".join(sections)


def summary(rows: list[Row]) -> str:
    ours = [cell for row in rows for name, cell in row.cells.items() if CONTENDERS[name].is_ours]
    sentences = [f"curvext completes {sum('failure' not in cell for cell in ours)} of its {len(ours)} cells."]
    for measure in MEASURES:
        if held := [contest for row in rows for contest in contests(row) if contest.measure == measure]:
            won = sum(not contest.is_lost for contest in held)
            sentences.append(f"It needs the least {measure} in {won} of the {len(held)} where a peer has a figure.")
    return " ".join(sentences)


def figures(cell: Cell, plain_bytes: int | None = None) -> str:
    """With `plain_bytes`, memory is also given as a multiple of them."""
    if "failure" in cell:
        return f"✗ {cell['failure']}"
    parts = [f"{cell['ratio']:.2f}×"] if "ratio" in cell else []
    if "peak_bytes" in cell:
        multiple = f" ({cell['peak_bytes'] / plain_bytes:.2f}×)" if plain_bytes else ""
        parts.append(_amount(cell["peak_bytes"] / 1e6, "MB") + multiple)
    return " · ".join(parts)


def plain_figures(cell: Cell) -> str:
    parts = [_amount(cell["seconds"] * 1e3, "ms")] if "seconds" in cell else []
    return " · ".join(filter(None, [*parts, figures(cell)]))


def _amount(number: float, unit: str) -> str:
    return f"{number:.{2 if number < 1 else 1 if number < 10 else 0}f} {unit}"


def _markdown(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])


def _label(quantity: str, contender: str) -> str:
    return QUANTITIES[quantity].label + ", compiled" * CONTENDERS[contender].is_compiled


def _losses(lost: list[Contest]) -> str:
    lines = []
    for row, measure, ours, peer in lost:
        shown = (MEASURES[measure], "failure")
        mine, theirs = (figures({k: v for k, v in row.cells[name].items() if k in shown}) for name in (ours, peer))
        lines.append([row.workload, _label(row.quantity, ours), mine, f"{theirs} ({CONTENDERS[peer].label})"])
    return _markdown(["Workload", "Quantity", "curvext", "Best peer"], lines)


def _table(record: Record, group: Group, rows: list[Row]) -> str:
    """A column for each library. Its compiled step goes on a line of its own."""
    offered = {row.quantity for row in rows}
    columns = [
        name for name, contender in CONTENDERS.items() if not contender.is_compiled and contender.offers & offered
    ]
    compiled = {contender.compiles: name for name, contender in CONTENDERS.items() if contender.is_compiled}
    lines = []
    for workload, members in groupby(rows, lambda row: row.workload):
        plain = record.get(workload, group.name)
        lines.append([f"**{workload}**", f"*plain step: {plain_figures(plain)}*", *[""] * len(columns)])
        plain_bytes = plain.get("peak_bytes") if group.trains else None
        for row in members:
            for names in (columns, [compiled.get(name) for name in columns]):
                if ran := [name for name in names if name in row.cells]:
                    lines.append(["", _label(row.quantity, ran[0]), *(_cell(row, name, plain_bytes) for name in names)])
    return _markdown(["Workload", "Quantity", *(CONTENDERS[name].label for name in columns)], lines)


def _cell(row: Row, contender: str | None, plain_bytes: int | None) -> str:
    if contender not in row.cells:
        return "not run" if contender and row.quantity in CONTENDERS[contender].offers else "–"
    cell = row.cells[contender]
    text = figures(cell, plain_bytes)
    is_compiled = CONTENDERS[contender].is_compiled
    others = [other for name, other in row.cells.items() if is_compiled or not CONTENDERS[name].is_compiled]
    if "ratio" in cell and cell["ratio"] == min(other["ratio"] for other in others if "ratio" in other):
        text = f"**{text}**"
    lost = [contest.measure for contest in contests(row) if contest.ours == contender and contest.is_lost]
    return text + "".join(f" {MARKS[measure]} {measure}" for measure in lost)


def _failures(rows: list[Row]) -> str:
    causes = defaultdict(list)
    for name, contender in CONTENDERS.items():
        for row in rows:
            if "failure" in row.cells.get(name, {}):
                detail = shorten(row.cells[name]["detail"].replace("`", "'"), 140, placeholder=" …")
                causes[contender.label, row.workload, detail].append(QUANTITIES[row.quantity].label)
    return "\n".join(f"- {who}, {where} ({', '.join(what)}): `{why}`" for (who, where, why), what in causes.items())
