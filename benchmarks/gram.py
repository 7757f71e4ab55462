"""`GGNGram` against the same matrix from the rows of `SqrtGGNExact`.

    python -m benchmarks.gram

Each figure is the best time through the rows over that of `GGNGram`, in one interleaved run.
"""

from torch import Tensor

from benchmarks.index import ratio
from benchmarks.workloads import WORKLOADS
from curvext import extend, extract
from curvext.extensions import GGNGram, SqrtGGNExact

SCALES = {"mlp": 0.125, "3c3d": 0.25}  # Of each workload's batch size.
ROUNDS = 5


def compare(name: str) -> float:
    task = WORKLOADS[name].build(SCALES[name])
    model = extend(task.model)

    def results(extension: GGNGram | SqrtGGNExact) -> list[Tensor]:
        with extract(extension):
            task.loss_fn(model(task.inputs), task.targets).backward()
        return [getattr(p, extension.savefield).flatten(0, 1).flatten(1) for p in model.parameters()]

    def directly() -> Tensor:
        return sum(results(GGNGram()))

    def by_rows() -> Tensor:
        return sum(rows @ rows.T for rows in results(SqrtGGNExact()))

    expected = by_rows()
    assert (directly() - expected).norm() < 1e-3 * expected.norm()
    return ratio(by_rows, directly, ROUNDS)[0]


def main() -> None:
    for name in SCALES:
        print(f"{name:6} {compare(name):.1f}", flush=True)


if __name__ == "__main__":
    main()
