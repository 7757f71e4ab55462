"""Opacus in its default mode, which stores per-sample gradients. Its own optimizer clips them."""

import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer

from benchmarks.agreement import MAX_NORM, Results
from benchmarks.contenders import Step
from benchmarks.contenders.common import reduce_gradients, take
from benchmarks.workloads import Task


def noiseless(optimizer_type: type[DPOptimizer], task: Task) -> DPOptimizer:
    return optimizer_type(
        torch.optim.SGD(task.model.parameters()),
        noise_multiplier=0,
        max_grad_norm=MAX_NORM,
        expected_batch_size=len(task.inputs),
        loss_reduction="sum",
    )


def prepare(task: Task, quantity: str) -> Step:
    # With "sum", Opacus leaves the loss's own factor in the per-sample gradients.
    model = GradSampleModule(task.model, loss_reduction="sum")
    optimizer = noiseless(DPOptimizer, task)

    def step() -> Results:
        optimizer.zero_grad(set_to_none=True)
        task.loss_fn(model(task.inputs), task.targets).backward()
        if quantity != "ClippedGrad":
            return reduce_gradients(take(task.model, "grad_sample"), quantity)
        optimizer.clip_and_accumulate()
        model.set_grad_sample_to_none()
        return take(task.model, "summed_grad")

    return step
