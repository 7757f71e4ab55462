"""curvext, with every option at its default."""

from benchmarks.agreement import MAX_NORM, Results
from benchmarks.contenders import KRONECKER, Step
from benchmarks.contenders.common import by_layer, take
from benchmarks.workloads import Task
from curvext import extend, extensions, extract


def prepare(task: Task, quantity: str) -> Step:
    layers = task.matrix_layers()
    extend(task.model)
    extend(task.loss_fn)
    arguments = [MAX_NORM] if quantity == "ClippedGrad" else []

    def step() -> Results:
        task.model.zero_grad()
        loss = task.loss()
        extension = getattr(extensions, quantity)(*arguments)
        with extract(extension):
            loss.backward()
        results = take(task.model, extension.savefield)
        return by_layer(results, layers, lambda layer: "expand") if quantity in KRONECKER else results

    return step
