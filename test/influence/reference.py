"""Influence scores from a backward pass for each sample and dense matrices."""

import torch

from test.support import damped


def gradients(model, summed_loss, samples, names=None):
    """Return `{name: [N, D]}`. `summed_loss` takes one of the samples."""
    parameters = {name: p for name, p in model.named_parameters() if names is None or name in names}
    rows = [
        torch.autograd.grad(summed_loss(each), list(parameters.values()), materialize_grads=True) for each in samples
    ]
    return {name: torch.stack([g.flatten() for g in column]) for name, column in zip(parameters, zip(*rows))}


def products(queries, train, blocks=None, damping=0.0):
    if blocks is None:
        return sum(queries[name] @ train[name].T for name in train) / (1 + damping)
    return sum(
        queries[name] @ torch.linalg.solve(damped(blocks[name].to_dense(), damping), train[name].T) for name in train
    )


def with_biases(rows, model, blocks):
    """Append each bias that has no block to its weight, as the last input."""
    rows = dict(rows)
    for name in [name for name in rows if name not in blocks]:
        bias, key = rows.pop(name), name.replace("bias", "weight")
        weight = rows[key].unflatten(1, (len(model.get_parameter(key)), -1))
        axis = 2 if weight.shape[1] == len(blocks[key].eigenvalues) else 1
        rows[key] = torch.cat([weight, bias.unsqueeze(axis)], axis).flatten(1)
    return rows
