"""The kernel method's step, from a dense Jacobian and the normal equations."""

import torch


def flat(tensors):
    parts = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors]
    return torch.cat([part.flatten() for part in parts])


def flat_gradient(model):
    return flat(torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())


def jacobian(model, outputs):
    options = {"retain_graph": True, "materialize_grads": True}
    return torch.stack(
        [flat(torch.autograd.grad(entry, list(model.parameters()), **options)) for entry in flat(outputs)]
    )


def least_squares(rows, residual, damping, start=0, centre=False):
    rows, residual = rows.double(), residual.detach().double()
    if centre:
        rows, residual = rows - rows.mean(0), residual - residual.mean()
    shift = len(rows) * damping
    return torch.linalg.solve(
        rows.T @ rows + shift * torch.eye(rows.shape[1]).double(), rows.T @ residual + shift * start
    )
