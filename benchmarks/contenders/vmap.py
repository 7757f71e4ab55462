"""PyTorch's own recipes: `vmap` over `grad` of a functional call, and over `jacrev` for Jacobians."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import functional_call, grad, jacrev, vmap

from benchmarks.agreement import MAX_NORM, NOISE_MULTIPLIER, Results
from benchmarks.contenders import Step
from benchmarks.contenders.common import reduce_gradients, reducer
from benchmarks.workloads import Task


def prepare(task: Task, quantity: str) -> Step:
    parameters = {name: parameter.detach() for name, parameter in task.trainable.items()}
    n, terms, targets = len(task.inputs), len(task.targets), task.targets_by_sample()
    reduce = reducer(task, quantity)

    def sample_logits(parameters: Results, sample: Tensor) -> Tensor:
        return functional_call(task.model, parameters, (sample[None],))

    def sample_loss(parameters: Results, sample: Tensor, labels: Tensor, factor: float) -> Tensor:
        return factor * F.cross_entropy(sample_logits(parameters, sample), labels, reduction="sum")

    sample_gradients = vmap(grad(sample_loss), in_dims=(None, 0, 0, None))
    sample_jacobians = vmap(jacrev(lambda *arguments: sample_logits(*arguments).flatten()), in_dims=(None, 0))

    def first_order() -> Results:
        return reduce(sample_gradients(parameters, task.inputs, targets, 1 / terms))

    def private_step() -> Results:
        task.optimizer.zero_grad()
        sums = reduce_gradients(sample_gradients(parameters, task.inputs, targets, n / terms), "ClippedGrad")
        for name, total in sums.items():
            task.trainable[name].grad = total.add_(torch.randn_like(total), alpha=NOISE_MULTIPLIER * MAX_NORM).div_(n)
        task.optimizer.step()
        return task.gradients()

    def sampled_diagonal() -> Results:
        """The sum of squared gradients for labels that the model itself draws."""
        task.zero_grad()
        logits = task.model(task.inputs)
        task.loss_fn(logits, task.targets).backward()
        labels = torch.multinomial(logits.detach().softmax(1), 1).view(n, -1)
        del logits
        return reduce_gradients(sample_gradients(parameters, task.inputs, labels, terms**-0.5), "SumGradSquared")

    def jacobians() -> Results:
        return sample_jacobians(parameters, task.inputs)

    def kernel() -> Results:
        matrices = [jacobian.flatten(2).flatten(0, 1) for jacobian in jacobians().values()]
        return {"all parameters": sum(rows @ rows.T for rows in matrices).unflatten(1, (n, -1)).unflatten(0, (n, -1))}

    steps = {"PrivateStep": private_step, "DiagGGNMC": sampled_diagonal, "Jacobian": jacobians, "TangentKernel": kernel}
    return steps.get(quantity, first_order)


def prepare_compiled(task: Task, quantity: str) -> Step:
    """The reduction is compiled with the gradients, so that the compiler may fuse them."""
    return torch.compile(prepare(task, quantity))
