"""Each token's share of gₙ·d.

A parameter enters the graph at operations whose output has a row for each token, and the gradient is a sum over those
rows. So the cotangent of each row is weighted by a number for its token, and the shares are the derivative of gₙ·d by
those numbers. That takes one product for each layer and direction, and needs no rule for the layer.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from curvext._engine import (
    MARK,
    Cotangents,
    Data,
    Edge,
    GuardRecorder,
    ModelGraph,
    Op,
    Owners,
    UnsupportedError,
    add_into,
    audit,
    below,
    differentiable_gradients,
    extended,
    flow,
    follow,
    reach_of,
    read_evidence,
    require_twice_differentiable,
    samples,
    scratch_buffers,
    seed_columns,
    sweep,
    tensors_in,
    unintercepted,
    vector_jacobian_product,
    vjp,
    warn,
)


class ByToken(nn.Module):
    """The model, with each token followed through the forward pass as a sample of its own.

    Attributes:
        shape: `[N, T]` of the last call.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.shape = model, torch.Size()

    def forward(self, *inputs: Any, **named: Any) -> Any:
        tokens = next(iter(tensors_in([named.get("input_ids"), named.get("inputs_embeds"), inputs, named])), None)
        if tokens is None or tokens.ndim < 2 + tokens.is_floating_point():
            raise ValueError("per_token needs token ids [N, T] or vectors [N, T, ...] as the model's first input.")
        owners = torch.arange(tokens.shape[:2].numel(), device="cpu")
        is_time_first = getattr(vars(self.model).get(MARK), "batch_dim", 0) == 1
        self.shape = tokens.shape[1::-1] if is_time_first else tokens.shape[:2]
        owners = owners.view(self.shape).T if is_time_first else owners.view(self.shape)
        with samples(tokens, owners), sdpa_kernel(SDPBackend.MATH):
            return self.model(*inputs, **named)


def token_products(data: Data, directions: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """Return `[Q, T]` for each of this rank's samples. The data's model is a `ByToken`."""
    model, like = data.model, next(iter(directions.values()))
    assert isinstance(model, ByToken)
    found: list[Tensor] = []

    def add(loss: Tensor, weight: float = 0.0) -> None:
        shares = like.new_zeros(len(like), model.shape.numel())
        if weight:
            with scratch_buffers(model), unintercepted():
                _write_shares(shares, loss, directions, model.shape)
        found.extend((weight * shares).view(len(like), *model.shape).unbind(1))

    with torch.enable_grad(), extended(model):
        data.run(lambda forward: forward(), add, "Scoring", uncounted=add)
    return found


def _write_shares(shares: Tensor, loss: Tensor, directions: Mapping[Tensor, Tensor], shape: torch.Size) -> None:
    graph = ModelGraph([loss], list(directions))
    audit(graph)
    layers = _layers_on_tokens(graph, shape)
    with graph.locating():
        require_twice_differentiable(graph, layers)
    weights = torch.ones(shares.shape[1] + 1, dtype=shares.dtype, device=shares.device, requires_grad=True)
    arrived: dict[Edge, Tensor] = {}

    def visit(op: Op, cotangents: Cotangents) -> None:
        if op not in layers or cotangents[0] is None:
            return
        with torch.enable_grad():
            per_row = weights[layers[op].tensor(weights.device)].to(cotangents[0])  # Nobody's rows read the last.
            weighted = [cotangents[0].clone() * per_row, *[None] * (len(cotangents) - 1)]
            for slot, gradient in zip(slots := _slots(op, with_data=False), vjp(graph[op], weighted, slots)):
                if gradient is not None:
                    add_into(arrived, op.input(slot), gradient[0].to(op.input(slot).dtype))

    steps = [(op, _slots(op, with_data=True)) for op in graph.ops if op.has_data and op.reach]
    with torch.no_grad(), graph.sweeping():
        sweep(graph, steps, seed_columns(graph.roots, [torch.ones_like(loss)]), visit)
    edges = [graph.for_autograd(edge) for edge in arrived]
    gradients = differentiable_gradients(graph, edges, list(directions), list(arrived.values()))
    for query, row in enumerate(shares):
        vectors = [direction[query].to(parameter) for parameter, direction in directions.items()]
        (derivative,) = vector_jacobian_product(gradients, [weights], vectors)
        row += 0 if derivative is None else derivative[:-1]


def _slots(op: Op, with_data: bool) -> list[int]:
    return [slot for slot in op.live_slots if op.input(slot).op.has_data == with_data]


def _layers_on_tokens(graph: ModelGraph, shape: torch.Size) -> dict[Op, Owners]:
    """Return the operations that apply a parameter to tokens, with the token of each element of their output."""
    guards = GuardRecorder(graph)
    evidence = read_evidence(graph, guards)
    if evidence.n != shape.numel():
        raise UnsupportedError(
            "The model says itself what its samples are, so per_token cannot. Leave out one of both."
        )
    anchors = {edge: anchor.owners for edge, anchor in evidence.anchors.items()}
    known = follow(guards, graph.ops, anchors, evidence.plausible, evidence.n)
    for op in graph.ops:  # What serves one token alone is that token's too, as the embedding of its position is.
        unknown = [slot for slot in _slots(op, with_data=True) if op.input(slot) not in known]
        if unknown and any(outputs := [known.get(edge) for edge in op.outputs]):
            found = flow(guards, op, outputs, unknown, evidence.n)
            known |= {op.input(slot): owners for slot, owners in found.items() if owners}
    tokens = {op: known[op.outputs[0]] for op in graph.ops if op.outputs[0] in known}
    # An expert may get one token of each sample too. Only after pooling does no tensor with more of them follow.
    unpooled = below(op for op, owners in tokens.items() if shape[1] == 1 or len(owners.present) > shape[0])
    layers = {op: owners for op, owners in tokens.items() if op in unpooled and _slots(op, with_data=False)}
    if not layers:
        raise UnsupportedError(
            "None of the parameters is applied to single tokens, so they have no shares. Choose `params` from the "
            "layers before the pooling, or leave out per_token."
        )
    lost = [op for op in unpooled if op in evidence.anchored and op not in tokens]
    if left_out := reach_of(op.input(slot) for op in lost for slot in _slots(op, with_data=False)):
        warn(
            f"No token has a row of its own where {', '.join(graph.names_in(left_out))} are used, so the shares leave "
            "those uses out. Leave them out of `params` to have the shares add up to the scores."
        )
    return layers
