"""The quantities that are benchmarked, most under the names of curvext's extensions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks import agreement, reference
from benchmarks.workloads import WORKLOADS, Task


@dataclass(frozen=True)
class Group:
    """Quantities that are measured against the same plain step."""

    name: str
    batch_size: int | None = None  # In place of the workload's.
    trains: bool = False  # The plain step ends with the optimizer's.


STATISTICS = Group("statistics")
PRIVACY = Group("privacy", trains=True)
ATTRIBUTION = Group("attribution")
# The Jacobians of `mlp` would take 15 GB at its own batch size.
JACOBIANS = Group("jacobians", batch_size=16)


@dataclass(frozen=True)
class Quantity:
    label: str
    references: Callable[[Task], dict[str, reference.Reference]]  # By quantity, since one pass serves several.
    digest: Callable[[Task, agreement.Results], agreement.Digest] = agreement.entries
    workloads: tuple[str, ...] = tuple(WORKLOADS)
    group: Group = STATISTICS


CLASSIC = ("mlp", "3c3d", "allcnnc", "resnet", "decoder", "decoder512", "distilgpt2")
TEN_CLASSES = ("mlp", "3c3d", "resnet")  # An exact quantity costs a backward pass per class.
CHAINS = ("mlp", "3c3d")
ATTRIBUTED = ("resnet", "decoder", "lora")
BUT_BAGS = tuple(name for name in WORKLOADS if name != "bags")  # Its per-sample gradients are 3 GB, nearly all zeros.

QUANTITIES = {
    "BatchGrad": Quantity("per-sample gradients", reference.first_order, workloads=BUT_BAGS),
    "BatchL2Grad": Quantity("gradient norms", reference.first_order, agreement.whole_norms),
    "SumGradSquared": Quantity("sum of squares", reference.first_order, workloads=CLASSIC),
    "Variance": Quantity("variance", reference.first_order, workloads=CLASSIC),
    "ClippedGrad": Quantity("clipped sum", reference.first_order),
    "DiagGGNMC": Quantity("sampled GGN diagonal", reference.sampled_diagonal, agreement.totals),
    "KFAC": Quantity("KFAC", reference.sampled_factors, partial(agreement.factors, sampled=True)),
    "DiagGGNExact": Quantity("exact GGN diagonal", reference.exact_diagonal, workloads=TEN_CLASSES),
    "KFLR": Quantity("KFLR", reference.exact_factors, agreement.factors, TEN_CLASSES),
    "DiagHessian": Quantity("Hessian diagonal", reference.exact_diagonal, workloads=CHAINS),
    "KFRA": Quantity("KFRA", reference.averaged_factors, agreement.factors, ("mlp",)),
    "PrivateStep": Quantity("private step", reference.first_order, group=PRIVACY),
    "DirectionalGrad": Quantity(
        "one direction", reference.directional, agreement.whole_products, ATTRIBUTED, ATTRIBUTION
    ),
    "ProjectedGrad": Quantity("projection", reference.first_order, agreement.projected_norms, ATTRIBUTED, ATTRIBUTION),
    "Jacobian": Quantity("Jacobians", reference.jacobians, workloads=CHAINS, group=JACOBIANS),
    "TangentKernel": Quantity("tangent kernel", reference.tangent_kernel, agreement.kernel, CHAINS, JACOBIANS),
}


def quantities_on(workload: str) -> list[str]:
    return [name for name, quantity in QUANTITIES.items() if workload in quantity.workloads]
