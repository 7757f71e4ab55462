"""The measurements of a run, kept in a JSON file that is rewritten after every cell."""

import json
import os
import platform
import re
import zlib
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.contenders import CONTENDERS
from benchmarks.quantities import QUANTITIES
from benchmarks.workloads import WORKLOADS

# Either figures ("peak_bytes", "seconds", "ratio") or a "failure" and its "detail".
Cell = dict[str, Any]


class Record:
    def __init__(self, folder: Path, scale: float):
        self.machine = describe_machine()
        # Figures from another machine, thread count or version must not share a table with new ones.
        self.path = folder / f"scale-{scale:g}-{zlib.crc32(self.machine.encode()):08x}.json"
        self._cells: dict[str, Cell] = json.loads(self.path.read_text())["cells"] if self.path.exists() else {}

    def get(self, *key: str) -> Cell | None:
        """The cell of `(workload, quantity, contender)`, or the plain step of `(workload,)`."""
        return self._cells.get("/".join(key))

    def put(self, *key: str, cell: Cell) -> None:
        self._cells["/".join(key)] = cell
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_suffix(".draft")
        draft.write_text(json.dumps({"machine": self.machine, "cells": self._cells}, indent=1))
        draft.replace(self.path)

    def workloads(self) -> list[str]:
        return [workload for workload in WORKLOADS if self.rows(workload)]

    def rows(self, workload: str) -> dict[str, dict[str, Cell]]:
        """The cells of a workload that have been run, by quantity and contender."""
        rows = {q: {c: cell for c in CONTENDERS if (cell := self.get(workload, q, c))} for q in QUANTITIES}
        return {quantity: row for quantity, row in rows.items() if row}


def describe_machine() -> str:
    model_name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model_name[1] if model_name else platform.machine()
    distributions = dict.fromkeys(["torch", *(contender.distribution for contender in CONTENDERS.values())])
    return (
        f"{processor} ({torch.backends.cpu.get_cpu_capability()}), {os.cpu_count()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, no GPU used; torch threads: {torch.get_num_threads()}. "
        f"Python {platform.python_version()}, {', '.join(map(_with_version, distributions))}."
    )


def _with_version(distribution: str) -> str:
    try:
        return f"{distribution} {version(distribution)}"
    except PackageNotFoundError:
        return f"{distribution} not installed"
