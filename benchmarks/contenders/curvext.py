"""curvext, with every option at its default."""

from collections.abc import Callable

import curvext
from benchmarks.agreement import MAX_NORM, NOISE_MULTIPLIER, PROJECTED_SIZE, Results
from benchmarks.contenders import KRONECKER, Step
from benchmarks.contenders.common import by_layer, take
from benchmarks.workloads import Task
from curvext import Extension, extend, extensions, extract
from curvext.privacy import PrivacyEngine


def prepare(task: Task, quantity: str) -> Step:
    if quantity == "PrivateStep":
        return _private_step(task)
    extend(task.model)
    extend(task.loss_fn)
    extension = _extension(task, quantity)

    def run() -> None:
        loss = task.loss()
        with extract(extension):
            loss.backward()

    return _step(task, quantity, extension, run)


def prepare_compiled(task: Task, quantity: str) -> Step:
    extension = _extension(task, quantity)
    run = curvext.compile_step(task.model, task.loss_fn, extension)
    return _step(task, quantity, extension, lambda: run(task.inputs, task.targets))


def _extension(task: Task, quantity: str) -> Extension:
    if quantity == "DirectionalGrad":
        return extensions.DirectionalGrad({task.trainable[name]: d[None] for name, d in task.direction.items()})
    arguments = {"ClippedGrad": [MAX_NORM], "ProjectedGrad": [PROJECTED_SIZE]}
    return getattr(extensions, quantity)(*arguments.get(quantity, []))


def _step(task: Task, quantity: str, extension: Extension, run: Callable[[], object]) -> Step:
    layers = task.matrix_layers()

    def step() -> Results:
        task.zero_grad()
        run()
        results = take(task, extension.savefield)
        if quantity in ("DirectionalGrad", "TangentKernel"):  # The peers give the sum.
            return {"all parameters": sum(results.values())}
        return by_layer(results, layers, lambda layer: "expand") if quantity in KRONECKER else results

    return step


def _private_step(task: Task) -> Step:
    sizes = {"batch_size": len(task.inputs), "dataset_size": 1000 * len(task.inputs)}
    engine = PrivacyEngine(task.model, task.optimizer, max_norm=MAX_NORM, noise_multiplier=NOISE_MULTIPLIER, **sizes)

    def step() -> Results:
        task.optimizer.zero_grad()
        engine.backward(task.sample_losses(task.model(task.inputs)))
        task.optimizer.step()
        return task.gradients()

    return step
