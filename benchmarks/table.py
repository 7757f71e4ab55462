"""The results as Markdown, and their place in the page."""

from collections import defaultdict
from pathlib import Path
from textwrap import shorten

from benchmarks.contenders import CONTENDERS
from benchmarks.quantities import QUANTITIES
from benchmarks.record import Cell, Record

START, END = "<!-- results: start -->", "<!-- results: end -->"


def fill_page(page: Path, markdown: str) -> None:
    before, _, rest = page.read_text().partition(START)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{page} needs the comments {START} and {END}, in this order.")
    page.write_text(f"{before}{START}\n\n{markdown}\n\n{END}{after}")


def render(record: Record, chart: str) -> str:
    """`chart` is the path of the picture as seen from the page."""
    sections = [
        f"Hardware: {record.machine}",
        _score(record),
        f"![Time of each library as a multiple of a plain step]({chart})",
        _table(record),
    ]
    if failures := _failures(record):
        sections += ["### Failures", failures]
    return "\n\n".join(sections)


def figures(cell: Cell) -> str:
    if "failure" in cell:
        return f"✗ {cell['failure']}"
    return f"{cell['ratio']:.2f}× · {cell['peak_bytes'] / 1e6:.0f} MB"


def _beaten(row: dict[str, Cell], measure: str) -> bool:
    """Whether a peer did better than curvext. Any figure does better than a failure."""
    ours = row["curvext"].get(measure, float("inf"))
    return any(cell[measure] < ours for cell in row.values() if measure in cell)


def _score(record: Record) -> str:
    rows = [row for workload in record.workloads() for row in record.rows(workload).values() if "curvext" in row]
    contested = [row for row in rows if any("ratio" in cell for name, cell in row.items() if name != "curvext")]
    fastest, smallest = (sum(not _beaten(row, measure) for row in contested) for measure in ("ratio", "peak_bytes"))
    return (
        f"curvext completes {sum('ratio' in row['curvext'] for row in rows)} of {len(rows)} rows. "
        f"Of the {len(contested)} that some peer completes, it is the fastest in {fastest} "
        f"and needs the least memory in {smallest}."
    )


def _table(record: Record) -> str:
    header = ["Workload", "Quantity", *(contender.label for contender in CONTENDERS.values())]
    lines = [header, ["---"] * len(header)]
    for workload in record.workloads():
        plain = record.get(workload)
        plain_text = f"*plain step: {plain['seconds'] * 1e3:.0f} ms · {plain['peak_bytes'] / 1e6:.0f} MB*"
        lines.append([f"**{workload}**", plain_text, *[""] * len(CONTENDERS)])
        for quantity, row in record.rows(workload).items():
            lines.append(["", QUANTITIES[quantity].label, *(_cell(row, quantity, name) for name in CONTENDERS)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(row: dict[str, Cell], quantity: str, contender: str) -> str:
    if contender not in row:
        return "not run" if quantity in CONTENDERS[contender].offers else "–"
    cell = row[contender]
    text = figures(cell)
    if "failure" in cell:
        return text
    if cell["ratio"] == min(other["ratio"] for other in row.values() if "ratio" in other):
        text = f"**{text}**"
    if contender == "curvext":
        text += " ▼ time" * _beaten(row, "ratio") + " ▽ memory" * _beaten(row, "peak_bytes")
    return text


def _failures(record: Record) -> str:
    lines = []
    for name, contender in CONTENDERS.items():
        for workload in record.workloads():
            causes = defaultdict(list)
            for quantity, row in record.rows(workload).items():
                if "failure" in row.get(name, {}):
                    detail = shorten(row[name]["detail"].replace("`", "'"), 140, placeholder=" …")
                    causes[detail].append(QUANTITIES[quantity].label)
            lines += [f"- {contender.label}, {workload} ({', '.join(q)}): `{cause}`" for cause, q in causes.items()]
    return "\n".join(lines)
