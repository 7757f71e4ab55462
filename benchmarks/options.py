"""The command-line options that `compare` and `cost` share."""

from argparse import ArgumentParser, ArgumentTypeError

from benchmarks.workloads import WORKLOADS


def common_parser(command: str, description: str, workloads: list[str], seconds: float) -> ArgumentParser:
    parser = ArgumentParser(prog=f"python -m benchmarks.{command}", description=description)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=workloads, help="default: %(default)s")
    parser.add_argument("--scale", type=positive, default=1, help="multiplies the batch size")
    parser.add_argument("--seconds", type=positive, default=seconds, help="timing of each cell (default: %(default)s)")
    return parser


def positive(text: str) -> float:
    if not 0 < (number := float(text)) < float("inf"):
        raise ArgumentTypeError(f"{text} is not a positive number")
    return number
