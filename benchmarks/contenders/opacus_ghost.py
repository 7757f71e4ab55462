"""Opacus's ghost clipping: one backward pass for the norms, and a second for the clipped sum."""

from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import nn

from benchmarks.agreement import MAX_NORM, Results
from benchmarks.contenders import Step
from benchmarks.contenders.opacus_hooks import noiseless
from benchmarks.workloads import Task


def prepare(task: Task, quantity: str) -> Step:
    model = GradSampleModuleFastGradientClipping(task.model, loss_reduction="sum", max_grad_norm=MAX_NORM)
    optimizer = noiseless(DPOptimizerFastGradientClipping, task)
    clipping_loss = DPLossFastGradientClipping(model, optimizer, nn.CrossEntropyLoss(reduction="sum"), "sum")

    def norms() -> Results:
        model.zero_grad(set_to_none=True)
        task.loss_fn(model(task.inputs), task.targets).backward()
        return {"all parameters": model.get_norm_sample().square()}

    def clipped_sum() -> Results:
        model.zero_grad(set_to_none=True)
        # The shape makes a sequence, not a token, the unit that is clipped.
        loss = clipping_loss(model(task.inputs), task.targets, shape=task.targets_by_sample().shape)
        (loss / len(task.targets)).backward()
        return {name: parameter.grad for name, parameter in task.model.named_parameters()}

    return norms if quantity == "BatchL2Grad" else clipped_sum
