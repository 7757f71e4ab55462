"""The measurements on one machine, kept in a JSON file that is rewritten after every row."""

import json
import os
import platform
import re
import zlib
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from benchmarks.contenders import CONTENDERS
from benchmarks.quantities import QUANTITIES
from benchmarks.workloads import WORKLOADS

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "build/benchmarks"
RESULTS = ROOT / "docs/benchmarks.json"  # Those that the manual shows.

# Either figures ("peak_bytes", and "seconds" with "ratio", as far as measured) or a "failure" and its "detail".
Cell = dict[str, Any]


class Row(NamedTuple):
    workload: str
    quantity: str
    cells: dict[str, Cell]  # By contender, for those that have run.


class Record:
    def __init__(self, path: Path, machine: str = ""):
        saved = json.loads(path.read_text()) if path.exists() else {"machine": machine, "cells": {}}
        self.path, self.machine, self._cells = path, saved["machine"], saved["cells"]

    @classmethod
    def of_this_machine(cls, device: str, scale: float) -> "Record":
        """Figures from another machine, thread count or version must not share a table with new ones."""
        machine = describe_machine(device)
        name = f"{torch.device(device).type}-scale-{scale:g}-{zlib.crc32(machine.encode()):08x}.json"
        return cls(FOLDER / name, machine)

    def get(self, *key: str) -> Cell:
        """The cell of `(workload, quantity, contender)`, or the plain step of `(workload, group)`. Empty if not run."""
        return self._cells.get("/".join(key), {})

    def put(self, *key: str, cell: Cell) -> None:
        """A figure that `cell` lacks keeps its saved value."""
        saved = self.get(*key)
        self._cells["/".join(key)] = cell if "failure" in cell or "failure" in saved else saved | cell

    def save(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_suffix(".draft")
        cells = ",\n".join(f"{json.dumps(key)}: {json.dumps(cell)}" for key, cell in self._cells.items())
        draft.write_text(f'{{"machine": {json.dumps(self.machine)}, "cells": {{\n{cells}\n}}}}\n')
        draft.replace(self.path)

    def rows(self) -> list[Row]:
        return [
            Row(workload, quantity, cells)
            for workload in WORKLOADS
            for quantity in QUANTITIES
            if (cells := {name: cell for name in CONTENDERS if (cell := self.get(workload, quantity, name))})
        ]


def describe_machine(device: str) -> str:
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M))
    # A virtual machine may give no more than the brand as its name.
    details = [f"{field} {fields[field]}" for field in ("cpu family", "model") if field in fields]
    details.append(torch.backends.cpu.get_cpu_capability())
    processor = f"{fields.get('model name', platform.machine())} ({', '.join(details)})"
    gpu = "no GPU used" if device == "cpu" else f"on one {torch.cuda.get_device_name(device)}"
    peers = [contender.distribution for contender in CONTENDERS.values() if not contender.is_ours]
    distributions = dict.fromkeys(["torch", *peers, "transformers", "peft"])
    return (
        f"{processor}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, {gpu}; "
        f"torch threads: {torch.get_num_threads()}. "
        f"Python {platform.python_version()}, {', '.join(map(_with_version, distributions))}."
    )


def _with_version(distribution: str) -> str:
    try:
        return f"{distribution} {version(distribution)}"
    except PackageNotFoundError:
        return f"{distribution} not installed"
