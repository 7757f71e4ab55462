"""Opacus's ghost clipping: one backward pass for the norms, and a second for the clipped sum."""

from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping, DPTensorFastGradientClipping
from torch import nn

from benchmarks.agreement import MAX_NORM, Results
from benchmarks.contenders import Step
from benchmarks.contenders.opacus_hooks import private_optimizer, reduction_for, with_own_layers
from benchmarks.workloads import Task


def prepare(task: Task, quantity: str) -> Step:
    task, reduction = with_own_layers(task), reduction_for(quantity)
    model = GradSampleModuleFastGradientClipping(task.model, loss_reduction=reduction, max_grad_norm=MAX_NORM)
    optimizer = private_optimizer(DPOptimizerFastGradientClipping, task, quantity)
    clipping_loss = DPLossFastGradientClipping(model, optimizer, nn.CrossEntropyLoss(reduction=reduction), reduction)

    def loss() -> DPTensorFastGradientClipping:
        # The shape makes a sequence, not a token, the unit that is clipped.
        return clipping_loss(model(task.inputs), task.targets, shape=task.targets_by_sample().shape)

    def norms() -> Results:
        task.zero_grad()
        task.loss_fn(model(task.inputs), task.targets).backward()
        return {"all parameters": model.get_norm_sample().square()}

    def clipped_sum() -> Results:
        task.zero_grad()
        (loss() / len(task.targets)).backward()
        return task.gradients()

    def private_step() -> Results:
        optimizer.zero_grad(set_to_none=True)
        loss().backward()
        optimizer.step()
        return task.gradients()

    return {"BatchL2Grad": norms, "ClippedGrad": clipped_sum, "PrivateStep": private_step}[quantity]
