"""PyTorch's own recipe for per-sample gradients: `vmap` over `grad` of a functional call."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import functional_call, grad, vmap

from benchmarks.agreement import Results
from benchmarks.contenders import Step
from benchmarks.contenders.common import reduce_gradients
from benchmarks.workloads import Task


def prepare(task: Task, quantity: str) -> Step:
    parameters = {name: parameter.detach() for name, parameter in task.model.named_parameters()}
    terms = len(task.targets)

    def sample_loss(parameters: Results, sample: Tensor, labels: Tensor, factor: float) -> Tensor:
        logits = functional_call(task.model, parameters, (sample[None],))
        return factor * F.cross_entropy(logits, labels, reduction="sum")

    sample_gradients = vmap(grad(sample_loss), in_dims=(None, 0, 0, None))

    def first_order() -> Results:
        gradients = sample_gradients(parameters, task.inputs, task.targets_by_sample(), 1 / terms)
        return reduce_gradients(gradients, quantity)

    def sampled_diagonal() -> Results:
        """The sum of squared gradients for labels that the model itself draws."""
        task.model.zero_grad()
        logits = task.model(task.inputs)
        task.loss_fn(logits, task.targets).backward()
        labels = torch.multinomial(logits.detach().softmax(1), 1).view(len(task.inputs), -1)
        del logits
        return reduce_gradients(sample_gradients(parameters, task.inputs, labels, terms**-0.5), "SumGradSquared")

    return sampled_diagonal if quantity == "DiagGGNMC" else first_order
