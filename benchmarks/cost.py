"""Print the cost of curvext's extensions, in time or memory, as a multiple of a plain step."""

import argparse
import sys
from functools import cache

from benchmarks.isolation import Failure, isolated, preload
from benchmarks.options import common_parser
from benchmarks.quantities import QUANTITIES, quantities_on
from benchmarks.trial import Trial, modules_needed
from benchmarks.workloads import SMALL_WORKLOADS


def parse_arguments() -> argparse.Namespace:
    parser = common_parser("cost", __doc__, SMALL_WORKLOADS, seconds=3)
    parser.add_argument("--extension", nargs="+", choices=QUANTITIES, help="default: those compared on each workload")
    parser.add_argument("--memory", action="store_true", help="measure peak memory instead of time")
    return parser.parse_args()


def time_cost(trial: Trial, extension: str) -> str:
    cell = isolated(trial.contender, "curvext", extension)
    return f"{cell['ratio']:6.2f}×{cell['seconds'] * 1e3:8.0f} ms"


def memory_cost(trial: Trial, extension: str) -> str:
    peak = isolated(trial.contender, "curvext", extension)["peak_bytes"]
    return f"{peak / plain_peak(trial):6.2f}×{peak / 1e6:8.0f} MB"


@cache
def plain_peak(trial: Trial) -> int:
    return isolated(trial.plain)["peak_bytes"]


def main() -> int:
    arguments = parse_arguments()
    preload(modules_needed(arguments.workload, ["curvext"]))
    cost, budget = (memory_cost, 0) if arguments.memory else (time_cost, arguments.seconds)
    failed = False
    for workload in arguments.workload:
        for extension in arguments.extension or quantities_on(workload):
            try:
                outcome = cost(Trial(workload, arguments.scale, budget), extension)
            except Failure as failure:
                outcome, failed = f"{failure.kind}: {failure.detail}", True
            print(f"{workload:12}{extension:16}{outcome}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
