"""The results as Markdown, and their place in the page."""

from collections import Counter
from pathlib import Path

from benchmarks.contenders import CONTENDERS
from benchmarks.quantities import PRIVACY, QUANTITIES
from benchmarks.record import Cell, Record, Row
from benchmarks.score import MEASURES, OUTCOMES, Contest, contests

START, END = "<!-- results: start -->", "<!-- results: end -->"


def fill_page(page: Path, markdown: str) -> None:
    before, _, rest = page.read_text().partition(START)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{page} needs the comments {START} and {END}, in this order.")
    page.write_text(f"{before}{START}\n\n{markdown}\n\n{END}{after}")


def render(record: Record, chart: str) -> str:
    """`chart` is the path of the picture as seen from the page."""
    rows = record.rows()
    sections = {
        "How does curvext compare?": f"{summary(rows)}\n\nHardware: {record.machine}",
        "How long does each quantity take?": f"![Time of each library as a multiple of a plain step]({chart})",
        "What does a private step cost?": _private_steps(record),
        "Where is a peer faster?": _losses(rows, "time"),
        "Where does a peer need less memory?": _losses(rows, "memory"),
        "Which libraries give a right result?": _completion(rows),
    }
    return "\n\n".join(f"## {question}\n\n{answer}" for question, answer in sections.items())


def summary(rows: list[Row]) -> str:
    counts = Counter((contest.measure, contest.outcome) for row in rows for contest in contests(row))
    lines = [[measure, *(str(counts[measure, outcome]) for outcome in OUTCOMES)] for measure in MEASURES]
    return markdown(["Against the best peer", "Wins", "Ties", "Losses"], lines)


def figures(cell: Cell) -> str:
    if "failure" in cell:
        return f"✗ {cell['failure']}"
    parts = [f"{cell['ratio']:.2f}×"] if "ratio" in cell else []
    if "peak_bytes" in cell:
        parts.append(_amount(cell["peak_bytes"] / 1e6, "MB"))
    return " · ".join(parts)


def markdown(header: list[str], lines: list[list[str]]) -> str:
    if not lines:
        return "No such cell was measured."
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])


def _amount(number: float, unit: str) -> str:
    return f"{number:.{2 if number < 1 else 1 if number < 10 else 0}f} {unit}"


def _private_steps(record: Record) -> str:
    names = [name for name, contender in CONTENDERS.items() if "PrivateStep" in contender.offers]
    lines = []
    for row in record.rows():
        if row.quantity == "PrivateStep":
            plain = record.get(row.workload, PRIVACY.name)
            time = [_amount(plain["seconds"] * 1e3, "ms")] if "seconds" in plain else []
            cells = [figures(row.cells[name]) if name in row.cells else "not run" for name in names]
            lines.append([row.workload, " · ".join(filter(None, [*time, figures(plain)])), *cells])
    return markdown(["Workload", "Plain step", *(CONTENDERS[name].label for name in names)], lines)


def _losses(rows: list[Row], measure: str) -> str:
    lost = [c for row in rows for c in contests(row) if c.measure == measure and c.outcome == "loss"]
    return markdown(["Workload", "Quantity", "curvext", "Best peer"], [_loss(contest) for contest in lost])


def _loss(contest: Contest) -> list[str]:
    row, measure, ours, peer = contest
    shown = (MEASURES[measure], "failure")
    mine, theirs = (figures({k: v for k, v in row.cells[name].items() if k in shown}) for name in (ours, peer))
    quantity = QUANTITIES[row.quantity].label + ", compiled" * CONTENDERS[ours].is_compiled
    return [row.workload, quantity, mine, f"{theirs} ({CONTENDERS[peer].label})"]


def _completion(rows: list[Row]) -> str:
    lines = []
    for name, contender in CONTENDERS.items():
        if cells := [row.cells[name] for row in rows if name in row.cells]:
            failures = Counter(cell["failure"] for cell in cells if "failure" in cell)
            kinds = ", ".join(f"{kind} ({count})" for kind, count in failures.most_common())
            lines.append([contender.label, f"{len(cells) - failures.total()} of {len(cells)}", kinds or "none"])
    return markdown(["Contender", "Cells right", "Failures"], lines)
