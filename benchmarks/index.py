"""What an attribution index costs: building it beside plain steps, and a search beside the bare matrix product.

    python -m benchmarks.index

Each figure is a ratio of the best times in one interleaved run. The searched index takes 4 GB on disk.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from benchmarks.meters import peak_bytes
from benchmarks.workloads import WORKLOADS
from curvext.influence import Index

BUILT = ["mlp", "3c3d", "resnet", "decoder", "lora"]
BATCHES, ROUNDS = 16, 2
WIDTH, QUERIES, ROWS_IN_A_BATCH = 1024, 100, 10_000


def ratio(ours: Callable[[], object], bare: Callable[[], object], rounds: int) -> tuple[float, float]:
    """Return the best time of the first over that of the second, and the latter."""
    seconds: dict = {ours: [], bare: []}
    for step in [ours, bare] * rounds:
        start = time.perf_counter()
        step()
        seconds[step].append(time.perf_counter() - start)
    return min(seconds[ours]) / min(seconds[bare]), min(seconds[bare])


def building(name: str, batches: int) -> None:
    task = WORKLOADS[name].build()
    task.model.eval()
    with tempfile.TemporaryDirectory() as folder:
        index = Index.create(folder, task.model, task.loss_fn)
        found, plain = ratio(
            lambda: index.add([(task.inputs, task.targets)] * batches),
            lambda: [task.plain_step() for _ in range(batches)],
            ROUNDS,
        )
    print(f"| `{name}` | {1000 * plain / batches:.0f} ms | {found:.2f} |", flush=True)


def total(output: Tensor, _: None) -> Tensor:
    return output.sum()


def searching(folder: Path, rows: int) -> None:
    torch.manual_seed(0)
    model, queries = nn.Linear(WIDTH, 1, bias=False), torch.randn(QUERIES, WIDTH)  # A sample is its own gradient.
    if not (folder / "index.json").exists():
        batches = ((torch.randn(len(ids), WIDTH), None) for ids in torch.arange(rows).split(ROWS_IN_A_BATCH))
        Index.create(folder, model, total, WIDTH, reduction="sum").add(batches)
    start = time.perf_counter()
    index = Index.open(folder, model, total, reduction="sum")
    opening = time.perf_counter() - start
    peak, _ = peak_bytes(lambda: index.search([(queries, None)]))
    matrix = torch.cat([load_file(file)["rows"] for file in folder.glob("0*.safetensors")])
    found, bare = ratio(lambda: index.search([(queries, None)]), lambda: queries @ matrix.T, 2 * ROUNDS)
    print(f"{QUERIES} queries against {len(index):,} rows take {found:.2f} times the bare product of {bare:.2f} s,")
    print(f"and {peak / 1e9:.2f} GB with what is mapped. Opening with checksums takes {opening:.1f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.index", description=__doc__.partition("\n")[0])
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=BUILT, help="default: %(default)s")
    parser.add_argument("--batches", type=int, default=BATCHES, help="in one call of add (default: %(default)s)")
    parser.add_argument("--rows", type=int, default=10**6, help="to search, or 0 (default: %(default)s)")
    parser.add_argument("--folder", type=Path, help="keep the searched index here, for the next run")
    options = parser.parse_args()
    print("| Workload | Plain step | Building, in plain steps for each batch |\n|---|--:|--:|")
    for name in options.workloads:
        building(name, options.batches)
    if options.rows:
        with tempfile.TemporaryDirectory() as folder:
            searching(options.folder or Path(folder), options.rows)


if __name__ == "__main__":
    main()
