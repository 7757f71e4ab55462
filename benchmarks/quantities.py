"""The quantities that are benchmarked, under the names of curvext's extensions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks import agreement, reference
from benchmarks.workloads import WORKLOADS, Task


@dataclass(frozen=True)
class Quantity:
    label: str
    references: Callable[[Task], dict[str, reference.Reference]]  # By quantity, since one pass serves several.
    digest: Callable[[Task, agreement.Results], agreement.Digest] = agreement.entries
    workloads: tuple[str, ...] = tuple(WORKLOADS)


TEN_CLASSES = ("mlp", "3c3d", "resnet")  # An exact quantity costs a backward pass per class.

QUANTITIES = {
    "BatchGrad": Quantity("per-sample gradients", reference.first_order),
    "BatchL2Grad": Quantity("gradient norms", reference.first_order, agreement.whole_norms),
    "SumGradSquared": Quantity("sum of squares", reference.first_order),
    "Variance": Quantity("variance", reference.first_order),
    "ClippedGrad": Quantity("clipped sum", reference.first_order),
    "DiagGGNMC": Quantity("sampled GGN diagonal", reference.sampled_diagonal, agreement.totals),
    "KFAC": Quantity("KFAC", reference.sampled_factors, partial(agreement.factors, sampled=True)),
    "DiagGGNExact": Quantity("exact GGN diagonal", reference.exact_diagonal, workloads=TEN_CLASSES),
    "KFLR": Quantity("KFLR", reference.exact_factors, agreement.factors, TEN_CLASSES),
    "DiagHessian": Quantity("Hessian diagonal", reference.exact_diagonal, workloads=("mlp", "3c3d")),
    "KFRA": Quantity("KFRA", reference.averaged_factors, agreement.factors, ("mlp",)),
}


def quantities_on(workload: str) -> list[str]:
    return [name for name, quantity in QUANTITIES.items() if workload in quantity.workloads]
