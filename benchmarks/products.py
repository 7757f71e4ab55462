"""Products of a curvature matrix with 16 columns, over two batches, beside curvlinops.

    python -m benchmarks.products

Each figure is our best time over theirs, in one interleaved run.
"""

import torch
from curvlinops import GGNLinearOperator, HessianLinearOperator

from benchmarks.index import ratio
from benchmarks.workloads import WORKLOADS
from curvext.operators import GGN, Hessian

SCALES = {"small_mlp": 1, "mlp": 0.25, "3c3d": 0.125}  # Of each workload's batch size.
COLUMNS, ROUNDS = 16, 3


def compare(name: str, ours: type, theirs: type) -> float:
    task = WORKLOADS[name].build(SCALES[name])
    model, data = task.model.eval(), [(task.inputs, task.targets)] * 2
    operator = ours(model, task.loss_fn, data)
    peer = theirs(model, task.loss_fn, list(model.parameters()), data, check_deterministic=False)
    columns = torch.randn(operator.shape[1], COLUMNS)
    expected = peer @ columns
    assert (operator @ columns - expected).norm() < 1e-3 * expected.norm()
    return ratio(lambda: operator @ columns, lambda: peer @ columns, ROUNDS)[0]


def main() -> None:
    print("| Workload | `Hessian` | `GGN` |\n|---|--:|--:|")
    for name in SCALES:
        found = compare(name, Hessian, HessianLinearOperator), compare(name, GGN, GGNLinearOperator)
        print(f"| `{name}` | {found[0]:.2f} | {found[1]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
