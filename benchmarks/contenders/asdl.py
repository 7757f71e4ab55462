"""ASDL: its Fisher makers for curvature, and its batch gradients for what they do not cover."""

import asdl
from torch import nn

from benchmarks.agreement import Factors, Results
from benchmarks.contenders import KRONECKER, Step
from benchmarks.contenders.common import kronecker_layers, reduce_gradients, take
from benchmarks.workloads import Task

FISHER_TYPES = {
    "SumGradSquared": asdl.FISHER_EMP,
    "Variance": asdl.FISHER_EMP,
    "DiagGGNMC": asdl.FISHER_MC,
    "KFAC": asdl.FISHER_MC,
    "DiagGGNExact": asdl.FISHER_EXACT,
    "KFLR": asdl.FISHER_EXACT,
}


def prepare(task: Task, quantity: str) -> Step:
    fisher_type = FISHER_TYPES.get(quantity)
    # Its diagonal can square each pixel or token on its own, which is not the square of a sample's gradient.
    has_positions = any(isinstance(layer, nn.Conv2d | nn.Embedding) for layer in task.model.modules())
    if fisher_type is None or (fisher_type == asdl.FISHER_EMP and has_positions):
        return lambda: reduce_gradients(_batch_gradients(task), quantity)
    return _fisher_step(task, quantity)


def _batch_gradients(task: Task) -> Results:
    asdl.save_batch_gradient(task.model, task.plain_step)
    return take(task, "batch_grad")


def _fisher_step(task: Task, quantity: str) -> Step:
    terms, kronecker = len(task.targets), quantity in KRONECKER
    layers = kronecker_layers(task) if kronecker else {}
    config = asdl.FisherConfig(
        FISHER_TYPES[quantity],
        [asdl.SHAPE_KRON if kronecker else asdl.SHAPE_DIAG],
        asdl.LOSS_CROSS_ENTROPY,
        ignore_modules=[m for m in task.model.modules() if m not in layers.values()] if kronecker else None,
        data_size=terms,
        scale=1 / terms if FISHER_TYPES[quantity] == asdl.FISHER_EMP else 1,
    )
    maker = asdl.get_fisher_maker(task.model, config)
    summed_loss = nn.CrossEntropyLoss(reduction="sum")  # The maker divides by `data_size` itself.

    def step() -> Results:
        task.zero_grad()
        maker.setup_loss_call(summed_loss, maker.setup_model_call(task.model, task.inputs), task.targets)
        maker.forward_and_backward(calc_loss_grad=True)
        fishers = {name: vars(m).pop("fisher") for name, m in task.model.named_modules() if "fisher" in vars(m)}
        if kronecker:
            return {name: Factors(fisher.kron.B, fisher.kron.A) for name, fisher in fishers.items()}
        diagonals = {
            f"{name}.{role}": diagonal
            for name, fisher in fishers.items()
            for role, diagonal in (("weight", fisher.diag.weight), ("bias", fisher.diag.bias))
            if diagonal is not None
        }
        return _variances(task, diagonals) if quantity == "Variance" else diagonals

    return step


def _variances(task: Task, sums_of_squares: Results) -> Results:
    n = len(task.inputs)
    return {
        name: squares / n - (task.model.get_parameter(name).grad / n).square()
        for name, squares in sums_of_squares.items()
    }
