"""PyTorch's forward mode, which forms no sample's gradient: along a direction, and for products with the kernel."""

import torch
from torch import Tensor
from torch.func import functional_call, jvp, vjp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.agreement import Results
from benchmarks.contenders import Step
from benchmarks.workloads import Task


def prepare(task: Task, quantity: str) -> Step:
    parameters = {name: parameter.detach() for name, parameter in task.trainable.items()}

    def logits(parameters: Results) -> Tensor:
        return functional_call(task.model, parameters, (task.inputs,))

    def kernel() -> Results:
        """J(Jᵀe) for each unit vector e. Only one sample has a share in Jᵀe, so it alone is sent backward."""

        def columns(sample: Tensor) -> Tensor:
            output, pull = vjp(lambda parameters: functional_call(task.model, parameters, (sample[None],)), parameters)
            units = torch.eye(output.numel(), device=output.device).view(-1, *output.shape)
            return vmap(lambda unit: jvp(logits, (parameters,), pull(unit))[1])(units)

        return {"all parameters": vmap(columns)(task.inputs)}

    if quantity == "TangentKernel":
        return kernel
    direction = task.direction

    def directional() -> Results:
        with sdpa_kernel(SDPBackend.MATH):  # The fused kernels have no forward mode.
            _, slopes = jvp(lambda parameters: task.sample_losses(logits(parameters)), (parameters,), (direction,))
        return {"all parameters": slopes[:, None] / len(slopes)}

    return directional
