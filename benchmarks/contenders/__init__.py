"""The libraries that are compared.

Each has a module with `prepare(task, quantity)`, which does the one-time set-up and returns a step.
A step runs the forward and backward pass and returns the results by parameter name (Kronecker
factors by layer name), scaled as curvext scales them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

from benchmarks.agreement import Results
from benchmarks.quantities import QUANTITIES
from benchmarks.workloads import Task

Step = Callable[[], Results]


@dataclass(frozen=True)
class Contender:
    label: str
    distribution: str
    module: str
    offers: frozenset[str]
    reduces_gradients: bool = False  # Its first-order statistics start from its per-sample gradients.

    def prepare(self, task: Task, quantity: str) -> Step:
        # Imported late, so that a peer that is absent or broken fails in its own cells only.
        return import_module(self.module).prepare(task, quantity)


EVERYTHING = frozenset(QUANTITIES)
FIRST_ORDER = frozenset({"BatchGrad", "BatchL2Grad", "SumGradSquared", "Variance", "ClippedGrad"})
KRONECKER = frozenset({"KFAC", "KFLR", "KFRA"})

CONTENDERS = {
    "curvext": Contender("curvext", "curvext", f"{__name__}.curvext", EVERYTHING),
    "backpack": Contender("BackPACK", "backpack-for-pytorch", f"{__name__}.backpack", EVERYTHING),
    "opacus": Contender("Opacus hooks", "opacus", f"{__name__}.opacus_hooks", FIRST_ORDER, reduces_gradients=True),
    "ghost": Contender("Opacus ghost", "opacus", f"{__name__}.opacus_ghost", frozenset({"BatchL2Grad", "ClippedGrad"})),
    "vmap": Contender("vmap", "torch", f"{__name__}.vmap", FIRST_ORDER | {"DiagGGNMC"}, reduces_gradients=True),
    "curvlinops": Contender("curvlinops", "curvlinops-for-pytorch", f"{__name__}.curvlinops", KRONECKER - {"KFRA"}),
    "asdl": Contender(
        "ASDL", "asdfghjkl", f"{__name__}.asdl", EVERYTHING - {"DiagHessian", "KFRA"}, reduces_gradients=True
    ),
}
