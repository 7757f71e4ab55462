"""BackPACK. It has no clipping, so that is done on its per-sample gradients."""

from backpack import backpack, extend, extensions
from torch import nn

from benchmarks.agreement import Results
from benchmarks.contenders import FIRST_ORDER, KRONECKER, Step
from benchmarks.contenders.common import by_layer, reduce_gradients, take
from benchmarks.workloads import Task


def prepare(task: Task, quantity: str) -> Step:
    layers = task.matrix_layers()
    # Second-order extensions must see every operation as a module. The converter keeps the parameters.
    model = extend(task.model, use_converter=quantity not in FIRST_ORDER and not _is_chain(task.model))
    loss_fn = extend(task.loss_fn)

    def step() -> Results:
        task.zero_grad()
        loss = loss_fn(model(task.inputs), task.targets)
        extension = getattr(extensions, "BatchGrad" if quantity == "ClippedGrad" else quantity)()
        with backpack(extension):
            loss.backward()
        results = take(task, extension.savefield)
        if quantity in KRONECKER:
            return by_layer(results, layers, lambda layer: "backpack" if isinstance(layer, nn.Conv2d) else "expand")
        return reduce_gradients(results, quantity) if quantity == "ClippedGrad" else results

    return step


def _is_chain(model: nn.Module) -> bool:
    return all(isinstance(module, nn.Sequential) or not any(module.children()) for module in model.modules())
