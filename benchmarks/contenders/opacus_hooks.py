"""Opacus in its default mode, which stores per-sample gradients. Its own optimizer clips them."""

from dataclasses import replace

from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from opacus.validators import ModuleValidator
from torch import nn

from benchmarks.agreement import MAX_NORM, NOISE_MULTIPLIER, Results
from benchmarks.contenders import Step
from benchmarks.contenders.common import reducer, take
from benchmarks.workloads import Task


def with_own_layers(task: Task) -> Task:
    """Opacus has an LSTM of its own to stand for torch's. The parameters keep their names and values."""
    for name, layer in task.model.named_children():
        if isinstance(layer, nn.LSTM):
            setattr(task.model, name, ModuleValidator.fix(layer).to(task.inputs.device))
    return replace(task)


def reduction_for(quantity: str) -> str:
    """With "sum", Opacus leaves the loss's own factor in the per-sample gradients."""
    return "mean" if quantity == "PrivateStep" else "sum"


def private_optimizer(optimizer_type: type[DPOptimizer], task: Task, quantity: str) -> DPOptimizer:
    return optimizer_type(
        task.optimizer,
        noise_multiplier=NOISE_MULTIPLIER,
        max_grad_norm=MAX_NORM,
        expected_batch_size=len(task.inputs),
        loss_reduction=reduction_for(quantity),
    )


def prepare(task: Task, quantity: str) -> Step:
    task = with_own_layers(task)
    model = GradSampleModule(task.model, loss_reduction=reduction_for(quantity))
    optimizer, reduce = private_optimizer(DPOptimizer, task, quantity), reducer(task, quantity)

    def step() -> Results:
        optimizer.zero_grad(set_to_none=True)
        task.loss_fn(model(task.inputs), task.targets).backward()
        if quantity == "PrivateStep":
            optimizer.step()
            take(task, "grad_sample")  # Or they would stay while other contenders run.
            return task.gradients()
        if quantity == "ClippedGrad":
            optimizer.clip_and_accumulate()
            take(task, "grad_sample")
            return take(task, "summed_grad")
        return reduce(take(task, "grad_sample"))

    return step
