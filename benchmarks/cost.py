"""Print the cost of curvext's extensions, in time or memory, as a multiple of a plain step."""

import argparse
import sys
from itertools import groupby

from benchmarks.isolation import Failure, preload
from benchmarks.options import common_parser
from benchmarks.quantities import QUANTITIES, quantities_on
from benchmarks.race import Race
from benchmarks.record import Cell
from benchmarks.trial import Trial, modules_needed
from benchmarks.workloads import SMALL_WORKLOADS


def parse_arguments() -> argparse.Namespace:
    parser = common_parser("cost", __doc__, SMALL_WORKLOADS, seconds=3)
    parser.add_argument("--extension", nargs="+", choices=QUANTITIES, help="default: those compared on each workload")
    parser.add_argument("--memory", action="store_true", help="measure peak memory instead of time")
    return parser.parse_args()


def describe(cell: Cell, plain: Cell) -> str:
    if "failure" in cell:
        return f"{cell['failure']}: {cell['detail']}"
    if "ratio" in cell:
        return f"{cell['ratio']:6.2f}×{cell['seconds'] * 1e3:8.1f} ms"
    return f"{cell['peak_bytes'] / plain['peak_bytes']:6.2f}×{cell['peak_bytes'] / 1e6:8.1f} MB"


def main() -> int:
    arguments = parse_arguments()
    preload(modules_needed(arguments.workload, ["curvext"]))
    failed = False
    for workload in arguments.workload:
        selected = arguments.extension or quantities_on(workload)
        for group, extensions in groupby(selected, lambda extension: QUANTITIES[extension].group):
            trial = Trial(workload, group, arguments.scale, arguments.device, weighs=arguments.memory)
            try:
                with Race(trial, 0 if arguments.memory else arguments.seconds) as race:
                    for extension in extensions:
                        cell = race.row(extension, ["curvext"])["curvext"]
                        print(f"{workload:12}{extension:16}{describe(cell, race.plain)}", flush=True)
                        failed |= "failure" in cell
            except Failure as failure:
                raise SystemExit(f"Plain PyTorch cannot run {workload}: {failure.detail}") from None
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
