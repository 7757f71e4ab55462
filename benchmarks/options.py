"""The command-line options that `compare` and `cost` share."""

import re
from argparse import ArgumentParser, ArgumentTypeError

import torch

from benchmarks.workloads import WORKLOADS


def common_parser(command: str, description: str, workloads: list[str], seconds: float) -> ArgumentParser:
    parser = ArgumentParser(prog=f"python -m benchmarks.{command}", description=description)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=workloads, help="default: %(default)s")
    parser.add_argument("--device", type=device, default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--scale", type=positive, default=1, help="multiplies the batch size")
    parser.add_argument("--seconds", type=positive, default=seconds, help="timing of each row (default: %(default)s)")
    return parser


def positive(text: str) -> float:
    if not 0 < (number := float(text)) < float("inf"):
        raise ArgumentTypeError(f"{text} is not a positive number")
    return number


def device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", text):
        raise ArgumentTypeError(f"{text} is not cpu, cuda or cuda:N")
    if text != "cpu" and (torch.device(text).index or 0) >= torch.cuda.device_count():
        raise ArgumentTypeError(f"torch finds no device {text} here")
    return text
