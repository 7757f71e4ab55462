"""The libraries that are compared.

Each has a module with `prepare(task, quantity)`, which does the one-time set-up and returns a step,
and may have `prepare_compiled` beside it. A step runs the forward and backward pass and returns the
results by parameter name (Kronecker factors by layer name), scaled as curvext scales them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

from benchmarks.agreement import Results
from benchmarks.quantities import QUANTITIES
from benchmarks.workloads import Task

Step = Callable[[], Results]

COMPILED_WORKLOADS = ("decoder", "small_mlp", "deep_lora", "lora")  # Each cell can take minutes to compile.


@dataclass(frozen=True)
class Contender:
    label: str
    distribution: str
    file: str
    offers: frozenset[str]
    reduces_gradients: bool = False  # Its first-order statistics start from its per-sample gradients.
    compiles: str | None = None  # The contender of which this is the compiled form.

    @property
    def module(self) -> str:
        return f"{__name__}.{self.file}"

    @property
    def is_ours(self) -> bool:
        return self.distribution == "curvext"

    @property
    def is_compiled(self) -> bool:
        return self.compiles is not None

    def runs(self, workload: str, quantity: str) -> bool:
        return quantity in self.offers and (not self.is_compiled or workload in COMPILED_WORKLOADS)

    def prepare(self, task: Task, quantity: str) -> Step:
        # Imported late, so that a peer that is absent or broken fails in its own cells only.
        module = import_module(self.module)
        return module.prepare_compiled(task, quantity) if self.is_compiled else module.prepare(task, quantity)


CLIPPING = frozenset({"BatchL2Grad", "ClippedGrad"})
FIRST_ORDER = CLIPPING | {"BatchGrad", "SumGradSquared", "Variance"}
FROM_GRADIENTS = FIRST_ORDER | {"PrivateStep", "DirectionalGrad", "ProjectedGrad"}
KRONECKER = frozenset({"KFAC", "KFLR", "KFRA"})
CURVATURE = KRONECKER | {"DiagGGNMC", "DiagGGNExact", "DiagHessian"}

CONTENDERS = {
    "curvext": Contender("curvext", "curvext", "curvext", frozenset(QUANTITIES)),
    "curvext_compiled": Contender("curvext compiled", "curvext", "curvext", CLIPPING | {"KFAC"}, compiles="curvext"),
    "backpack": Contender("BackPACK", "backpack-for-pytorch", "backpack", FIRST_ORDER | CURVATURE),
    "opacus": Contender("Opacus hooks", "opacus", "opacus_hooks", FROM_GRADIENTS, reduces_gradients=True),
    "ghost": Contender("Opacus ghost", "opacus", "opacus_ghost", CLIPPING | {"PrivateStep"}),
    "vmap": Contender(
        "vmap", "torch", "vmap", FROM_GRADIENTS | {"DiagGGNMC", "Jacobian", "TangentKernel"}, reduces_gradients=True
    ),
    "vmap_compiled": Contender("vmap compiled", "torch", "vmap", CLIPPING, reduces_gradients=True, compiles="vmap"),
    "jvp": Contender("jvp", "torch", "jvp", frozenset({"DirectionalGrad", "TangentKernel"})),
    "curvlinops": Contender("curvlinops", "curvlinops-for-pytorch", "curvlinops", KRONECKER - {"KFRA"}),
    "asdl": Contender(
        "ASDL", "asdfghjkl", "asdl", FIRST_ORDER | (CURVATURE - {"DiagHessian", "KFRA"}), reduces_gradients=True
    ),
}
