"""Run curvext beside its peers, then write the table and the chart of docs/benchmarks.md.

The selected cells are measured anew, and the others keep their saved figures. At another scale
than 1, the table and the chart go to build/benchmarks and the docs stay as they are.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

from benchmarks import chart, table
from benchmarks.contenders import CONTENDERS, FIRST_ORDER
from benchmarks.isolation import Failure, isolated, preload
from benchmarks.options import common_parser
from benchmarks.quantities import QUANTITIES, quantities_on
from benchmarks.record import Record
from benchmarks.trial import Trial, modules_needed
from benchmarks.workloads import SMALL_WORKLOADS

ROOT = Path(__file__).resolve().parent.parent
# These take minutes and repeat the kernel of the sampled GGN diagonal, so they run only when asked for by name.
ON_REQUEST = {("distilgpt2", "SumGradSquared"), ("distilgpt2", "Variance")}


def parse_arguments() -> argparse.Namespace:
    parser = common_parser("compare", __doc__, [*SMALL_WORKLOADS, "distilgpt2"], seconds=2)
    parser.add_argument("--quantity", nargs="+", choices=QUANTITIES)
    parser.add_argument("--contender", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--resume", action="store_true", help="measure only the cells that have no saved result")
    return parser.parse_args()


def pending_cells(record: Record, workload: str, arguments: argparse.Namespace) -> list[tuple[str, str]]:
    selected = arguments.quantity or [quantity for quantity in QUANTITIES if (workload, quantity) not in ON_REQUEST]
    return [
        (quantity, name)
        for quantity in quantities_on(workload)
        for name in arguments.contender
        if quantity in selected
        and quantity in CONTENDERS[name].offers
        and not (arguments.resume and record.get(workload, quantity, name))
    ]


def measure(record: Record, trial: Trial, cells: list[tuple[str, str]]) -> None:
    plain = isolated(trial.plain)
    record.put(trial.workload, cell=plain)
    trial = replace(trial, limit=12 + 8 * plain["seconds"])
    references, without_gradients = {}, {}
    for quantity, name in cells:
        start = time.perf_counter()
        if quantity not in references:
            references |= isolated(trial.references, quantity)
        if name in without_gradients and quantity in FIRST_ORDER:
            cell = without_gradients[name]
        else:
            try:
                cell = isolated(trial.contender, name, quantity, references[quantity])
            except Failure as failure:
                cell = {"failure": failure.kind, "detail": failure.detail}
                if quantity == "BatchGrad" and (CONTENDERS[name].reduces_gradients or failure.kind == "incomplete"):
                    without_gradients[name] = cell  # Its statistics would fail alike, and as slowly.
        record.put(trial.workload, quantity, name, cell=cell)
        outcome = f"{table.figures(cell):22}{time.perf_counter() - start:5.1f} s  {cell.get('detail', '')}"
        print(f"{trial.workload:12}{quantity:16}{name:12}{outcome[:160]}", flush=True)


def publish(record: Record, in_docs: bool) -> Path:
    if in_docs:
        page, picture = ROOT / "docs/benchmarks.md", ROOT / "docs/images/benchmarks.png"
    else:
        page, picture = record.path.with_suffix(".md"), record.path.with_suffix(".png")
        page.write_text(f"{table.START}\n{table.END}\n")
    chart.draw(record, picture)
    table.fill_page(page, table.render(record, picture.relative_to(page.parent).as_posix()))
    return page


def main() -> None:
    arguments = parse_arguments()
    preload([chart.__name__, *modules_needed(arguments.workload, arguments.contender)])
    record = Record(ROOT / "build/benchmarks", arguments.scale)
    for workload in arguments.workload:
        if cells := pending_cells(record, workload, arguments):
            try:
                measure(record, Trial(workload, arguments.scale, arguments.seconds), cells)
            except Failure as failure:
                raise SystemExit(f"Plain PyTorch cannot run {workload}: {failure.detail}") from None
    if not record.workloads():
        raise SystemExit("No selected contender offers a selected quantity on these workloads.")
    print(f"Wrote {publish(record, in_docs=arguments.scale == 1)} from {record.path}")


if __name__ == "__main__":
    main()
