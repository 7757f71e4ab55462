"""The digests that contenders must match, from plain autograd on the CPU and from no contender.

Every workload has a mean cross-entropy loss. A source turns logits into columns: vectors that,
sent backward, give the gradient or a square root of the GGN.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from benchmarks.agreement import MAX_NORM, Digest, Expected, factor_key, pick_entries, probes, project
from benchmarks.workloads import Task

Reference = dict[str, Expected]
Source = Callable[[Tensor, Tensor, int], Iterator[Tensor]]

PROJECTION_NOISE = 0.3  # The few parameters that hold most of a norm each keep 32 directions on a side.


def gradient_column(logits: Tensor, targets: Tensor, terms: int) -> Iterator[Tensor]:
    yield _residual(logits, targets) / terms


def sampled_columns(logits: Tensor, targets: Tensor, terms: int, draws: int) -> Iterator[Tensor]:
    for _ in range(draws):
        yield _residual(logits, torch.distributions.Categorical(logits=logits).sample()) / terms**0.5


def exact_columns(logits: Tensor, targets: Tensor, terms: int) -> Iterator[Tensor]:
    for label, probability in enumerate(logits.softmax(1).T):
        yield _residual(logits, torch.full_like(targets, label)) * (probability[:, None] / terms).sqrt()


def unit_columns(logits: Tensor, targets: Tensor, terms: int) -> Iterator[Tensor]:
    yield from torch.eye(logits.numel()).view(-1, *logits.shape)


def first_order(task: Task) -> dict[str, Reference]:
    gradients, squared_norms = _sample_by_sample(task, gradient_column)
    whole_norms = sum(squared_norms.values())
    clipping = (MAX_NORM / whole_norms.sqrt()).clamp(max=1)
    # A private step clips the gradient of a sample's own mean loss, which is N times its share, and divides by N.
    private_clipping = (MAX_NORM / len(task.inputs) / whole_norms.sqrt()).clamp(max=1)

    def each(reduce: Callable[[Tensor], Tensor]) -> Reference:
        return {name: Expected(reduce(gradient)) for name, gradient in gradients.items()}

    return {
        "BatchGrad": each(lambda g: g),
        "BatchL2Grad": {"the squared norm": Expected(whole_norms)},
        "SumGradSquared": each(lambda g: g.square().sum(0)),
        "Variance": each(lambda g: g.var(0, correction=0)),
        "ClippedGrad": each(lambda g: clipping @ g),
        "PrivateStep": each(lambda g: private_clipping @ g),
        "ProjectedGrad": {"the squared norm": Expected(whole_norms, PROJECTION_NOISE)},
    }


def directional(task: Task) -> dict[str, Reference]:
    products = [
        sum((gradient * task.direction[name]).sum() for name, gradient in gradients.items())
        for gradients in _gradients(task, gradient_column)
    ]
    return {"DirectionalGrad": {"the inner product": Expected(torch.stack(products)[:, None])}}


def jacobians(task: Task) -> dict[str, Reference]:
    rows, _ = _sample_by_sample(task, unit_columns)
    return {"Jacobian": {name: Expected(each.unflatten(0, (len(task.inputs), -1))) for name, each in rows.items()}}


def tangent_kernel(task: Task) -> dict[str, Reference]:
    """UᵀJJᵀU for the probes U, from one backward pass for each probe."""
    logits, parameters = task.model(task.inputs), list(task.trainable.values())
    images = [
        parameters_to_vector(torch.autograd.grad(logits, parameters, probe.view_as(logits), retain_graph=True))
        for probe in probes(logits.numel()).T
    ]
    return {"TangentKernel": {"the kernel": Expected(_gram(torch.stack(images, 1)))}}


def sampled_diagonal(task: Task) -> dict[str, Reference]:
    _, squared_norms = _sample_by_sample(task, partial(sampled_columns, draws=_draws(task)))
    return {"DiagGGNMC": {name: _noisy_sum(shares, _draws(task)) for name, shares in squared_norms.items()}}


def exact_diagonal(task: Task) -> dict[str, Reference]:
    roots, _ = _sample_by_sample(task, exact_columns)
    diagonal = {name: Expected(root.square().sum(0)) for name, root in roots.items()}
    # The Hessian's diagonal is benchmarked on piecewise-linear networks only, where it is the GGN's.
    return {"DiagGGNExact": diagonal, "DiagHessian": diagonal}


def sampled_factors(task: Task) -> dict[str, Reference]:
    reference, cotangents = _trace_layers(task, partial(sampled_columns, draws=_draws(task)))
    shares = defaultdict(list)
    for key, s in cotangents:
        shares[key].append(s.square().sum((1, 2)))
    return {"KFAC": reference | {key: _noisy_sum(torch.cat(each), _draws(task)) for key, each in shares.items()}}


def exact_factors(task: Task) -> dict[str, Reference]:
    reference, cotangents = _trace_layers(task, exact_columns)
    output_sides = defaultdict(float)
    for key, s in cotangents:
        output_sides[key] += _gram(s @ probes(s.shape[-1]))
    return {"KFLR": reference | {key: Expected(value) for key, value in output_sides.items()}}


@torch.no_grad()
def averaged_factors(task: Task) -> dict[str, Reference]:
    """KFRA's recursion, for a chain of linear layers and ReLUs."""
    x, chain, reference = task.inputs, [], {}
    for name, layer in task.model.named_children():
        chain.append((name, layer, x))
        x = layer(x)
    curvature = sum(_gram(column) for column in exact_columns(x, task.targets, len(x)))
    for name, layer, a in reversed(chain):
        if isinstance(layer, nn.Linear):
            reference[factor_key(name, "A", "expand")] = Expected(project(_gram(a) / len(a)))
            reference[factor_key(name, "B", "expand")] = Expected(project(curvature))
            curvature = layer.weight.T @ curvature @ layer.weight
        else:
            curvature = curvature * _gram((a > 0).float()) / len(a)
    return {"KFRA": reference}


def _sample_by_sample(task: Task, source: Source) -> tuple[Digest, Digest]:
    """Some entries, and the squared norm, of each parameter's gradient: one row per sample and column."""
    entries, squared_norms = defaultdict(list), defaultdict(list)
    for gradients in _gradients(task, source):
        for name, gradient in gradients.items():
            entries[name].append(pick_entries(gradient, gradient.shape))
            squared_norms[name].append(gradient.square().sum())
    return _stack(entries), _stack(squared_norms)


def _gradients(task: Task, source: Source) -> Iterator[dict[str, Tensor]]:
    """The gradients by parameter, for each sample alone and each of its columns."""
    parameters = list(task.trainable.values())
    for sample, targets in zip(task.inputs.split(1), task.targets_by_sample()):
        logits = task.model(sample)
        for column in source(logits.detach(), targets, len(task.targets)):
            yield dict(zip(task.trainable, torch.autograd.grad(logits, parameters, column, retain_graph=True)))


def _trace_layers(task: Task, source: Source) -> tuple[Reference, Iterator[tuple[str, Tensor]]]:
    """The input-side factors, and the `[N, positions, outputs]` cotangents that make the output sides."""
    layers, calls = task.matrix_layers(), {}
    for layer in layers.values():
        layer.register_forward_hook(lambda layer, inputs, output: calls.update({layer: (inputs[0].detach(), output)}))
    logits = task.model(task.inputs)

    input_sides = {}
    for name, layer in layers.items():
        a = _by_position(layer, _probe_input(layer, calls[layer][0]))
        input_sides[factor_key(name, "A", "expand")] = Expected(_gram(a) / a.shape[:2].numel())
        input_sides[factor_key(name, "A", "backpack")] = Expected(_gram(a) / len(a))

    def cotangents() -> Iterator[tuple[str, Tensor]]:
        outputs = [calls[layer][1] for layer in layers.values()]
        for column in source(logits.detach(), task.targets, len(task.targets)):
            gradients = torch.autograd.grad(logits, outputs, column, retain_graph=True)
            for (name, layer), gradient in zip(layers.items(), gradients):
                s = _by_position(layer, gradient)
                yield factor_key(name, "B", "expand"), s
                yield factor_key(name, "B", "backpack"), s.sum(1, keepdim=True)

    return input_sides, cotangents()


def _probe_input(layer: nn.Module, x: Tensor) -> Tensor:
    """The layer's output with the probes for weights: projected patches, without forming any patch."""
    if not isinstance(layer, nn.Conv2d):
        return x @ probes(x.shape[-1])
    kernel_shape = layer.weight.shape[1:]
    return F.conv2d(x, probes(kernel_shape.numel()).T.reshape(-1, *kernel_shape), None, layer.stride, layer.padding)


def _by_position(layer: nn.Module, output: Tensor) -> Tensor:
    channels_last = output.movedim(1, -1) if isinstance(layer, nn.Conv2d) else output
    return channels_last.reshape(len(output), -1, channels_last.shape[-1])


def _draws(task: Task) -> int:
    """Enough for 32 shares. Those of a pretrained model are skewed, so that a few misjudge both mean and spread."""
    return -(-32 // len(task.inputs))


def _noisy_sum(shares: Tensor, draws: int) -> Expected:
    """The sum of the samples' shares, averaged over the draws, with room for one more draw of it."""
    mean, variance_of_draw = shares.sum() / draws, len(shares) / draws * shares.var()
    standard_error = (variance_of_draw * (1 + 1 / draws)).sqrt()  # Of the difference between the two.
    margin = 0.05 + 1 / len(shares)  # A few shares can underestimate their own spread.
    return Expected(mean, float(5 * standard_error / mean) + margin)


def _residual(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.softmax(1).scatter_add_(1, labels[:, None], -torch.ones(len(labels), 1))


def _gram(vectors: Tensor) -> Tensor:
    rows = vectors.flatten(0, -2)
    return rows.T @ rows


def _stack(rows: dict[str, list[Tensor]]) -> Digest:
    return {name: torch.stack(tensors) for name, tensors in rows.items()}
