"""Run curvext beside its peers, then write the tables and the chart of docs/benchmarks.md.

The selected cells are measured anew, and the others keep their saved figures. On a GPU, or at another
scale than 1, the tables and the chart go to build/benchmarks and the docs stay as they are.
"""

import argparse
import sys
import time
from itertools import groupby

from benchmarks import report, table
from benchmarks.contenders import CONTENDERS, FROM_GRADIENTS
from benchmarks.isolation import Failure, isolated, preload
from benchmarks.options import common_parser, positive
from benchmarks.quantities import QUANTITIES, quantities_on
from benchmarks.race import Race
from benchmarks.record import Cell, Record
from benchmarks.score import MEASURES
from benchmarks.trial import Trial, modules_needed
from benchmarks.workloads import SMALL_WORKLOADS

# These take minutes and repeat the kernel of the sampled GGN diagonal, so they run only when asked for by name.
ON_REQUEST = {("distilgpt2", "SumGradSquared"), ("distilgpt2", "Variance")}
MODES = ("eager", "compiled")


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = common_parser("compare", __doc__, [*SMALL_WORKLOADS, "distilgpt2"], seconds=2)
    parser.add_argument("--quantity", nargs="+", choices=QUANTITIES)
    parser.add_argument("--contender", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--mode", nargs="+", choices=MODES, default=MODES, help="the kind of contender (default: both)")
    parser.add_argument("--measure", nargs="+", choices=MEASURES, default=list(MEASURES), help="default: both")
    meaning = "seconds for a first step, beyond eight plain steps (default: %(default)s)"
    parser.add_argument("--patience", type=positive, default=12, help=meaning)
    parser.add_argument("--resume", action="store_true", help="measure only the cells that have no saved result")
    return parser.parse_args(words)


def pending_rows(record: Record, workload: str, arguments: argparse.Namespace) -> dict[str, list[str]]:
    """The contenders to run, by quantity."""

    def is_pending(quantity: str, name: str) -> bool:
        contender, saved = CONTENDERS[name], record.get(workload, quantity, name)
        is_done = "failure" in saved or all(MEASURES[measure] in saved for measure in arguments.measure)
        is_chosen = name in arguments.contender and MODES[contender.is_compiled] in arguments.mode
        return is_chosen and contender.runs(workload, quantity) and not (arguments.resume and is_done)

    selected = arguments.quantity or [quantity for quantity in QUANTITIES if (workload, quantity) not in ON_REQUEST]
    return {
        quantity: names
        for quantity in quantities_on(workload)
        if quantity in selected and (names := [name for name in CONTENDERS if is_pending(quantity, name)])
    }


def measure(record: Record, workload: str, rows: dict[str, list[str]], arguments: argparse.Namespace) -> None:
    budget = arguments.seconds if "time" in arguments.measure else 0
    references, without_gradients = {}, {}
    for group, quantities in groupby(rows, lambda quantity: QUANTITIES[quantity].group):
        start = time.perf_counter()
        trial = Trial(workload, group, arguments.scale, arguments.device, weighs="memory" in arguments.measure)
        with Race(trial, budget, arguments.patience) as race:
            for quantity in quantities:
                if quantity not in references:
                    references |= isolated(trial.references, quantity)
                doomed = without_gradients if quantity in FROM_GRADIENTS else {}
                ran = race.row(quantity, [name for name in rows[quantity] if name not in doomed], references[quantity])
                without_gradients |= {name: cell for name, cell in ran.items() if lacks_gradients(name, quantity, cell)}
                record.put(workload, group.name, cell=race.plain)
                print(f"{workload}, {quantity}: {time.perf_counter() - start:.1f} s")
                for name in rows[quantity]:
                    record.put(workload, quantity, name, cell=(cell := (doomed | ran)[name]))
                    print(f"    {name:18}{table.figures(cell):22}{cell.get('detail', '')[:120]}".rstrip(), flush=True)
                record.save()
                start = time.perf_counter()


def lacks_gradients(name: str, quantity: str, cell: Cell) -> bool:
    """Whether all that this contender makes of per-sample gradients would fail like this cell, and as slowly."""
    if "failure" not in cell or quantity not in ("BatchGrad", "BatchL2Grad"):
        return False
    return CONTENDERS[name].reduces_gradients or cell["failure"] == "incomplete"


def main() -> int:
    arguments = parse_arguments()
    preload([report.__name__, *modules_needed(arguments.workload, arguments.contender)])
    record, failed = Record.of_this_machine(arguments.device, arguments.scale), False
    for workload in arguments.workload:
        try:
            measure(record, workload, pending_rows(record, workload, arguments), arguments)
        except Failure as failure:
            print(f"Plain PyTorch cannot run {workload}: {failure.detail}", file=sys.stderr)
            failed = True
    if record.rows():
        report.publish(record, in_docs=arguments.scale == 1 and arguments.device == "cpu")
    elif not failed:
        raise SystemExit("No selected contender offers a selected quantity on these workloads.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
