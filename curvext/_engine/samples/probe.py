"""Finding an operation's layout by experiment: change some samples' cotangents and see what changes."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from curvext._engine.base.cache import get_or_compute
from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.checkpoints import KeepRecomputed
from curvext._engine.graph.calls import Communicates
from curvext._engine.graph.graph import Graph
from curvext._engine.graph.guards import GuardRecorder
from curvext._engine.graph.ops import LiveOp, Op
from curvext._engine.graph.sweep import vjp
from curvext._engine.samples.codes import Code, noise, telling_scales
from curvext._engine.samples.owners import NOBODY, Owners, reshaped, tidy

Layouts = Sequence[Owners | None]


def probe(
    guards: GuardRecorder, op: Op, outputs: Layouts, slots: Sequence[int], n: int, untidy: bool = False
) -> Layouts:
    """Return the layout of each slot, given those of the outputs. None means that samples meet there.

    With `untidy`, elements that get no gradient at these values stay nobody's.
    """
    live = guards.graph[op]
    # An outcome is kept only if nothing that the key leaves out could change it.
    if op.ignores_values and None not in op.inputs and op.kind != kinds.AS_STRIDED:
        shapes = (*op.shapes, *(edge.shape for edge in op.inputs if edge))
        key = op.kind, tuple(op.options.values()), shapes, tuple(outputs), tuple(slots), n
        return get_or_compute(key, lambda: _tidied(_experiment(live, outputs, slots, n), n))
    try:
        found = None if untidy else _if_unchanged(guards.graph, op, outputs, slots, n)
        found = found or _tidied(_experiment(live, outputs, slots, n), 0 if untidy else n)
    except Communicates:
        return [None] * len(slots)
    if apart := {slot: owners for slot, owners in zip(slots, found) if owners}:
        guards.rely_on(keeps_apart, op, outputs, apart, n)
    return found


def _tidied(layouts: Layouts, n: int) -> Layouts:
    return [owners and tidy(owners, n) for owners in layouts] if n else layouts


def _if_unchanged(graph: Graph, op: Op, outputs: Layouts, slots: Sequence[int], n: int) -> Layouts | None:
    """Return the layouts if the samples simply keep their places, which takes few calls to show."""
    owners, shapes = outputs[0], [op.input(slot).shape for slot in slots]
    sizes = {torch.Size(shape).numel() for shape in (op.shape, *shapes)}
    if len(outputs) > 1 or not owners or owners.ids.min() == NOBODY or len(sizes) > 1:
        return None
    guesses = [reshaped(owners, op.shape, shape) for shape in shapes]
    return guesses if keeps_apart(graph, op, outputs, dict(zip(slots, guesses)), n, everywhere=True) else None


@torch.no_grad()
def keeps_apart(
    graph: Graph, op: Op, outputs: Layouts, inputs: Mapping[int, Owners], n: int, everywhere: bool = False
) -> Tensor | bool:
    """Tell whether scaling each sample's cotangents scales just its own part of each input's, and nobody's is zero.

    With `everywhere`, a zero is no proof: it may be a unit that is off, or an element that the operation leaves out.
    """

    def scales(owners: Owners, like: Tensor) -> Tensor:
        return telling_scales(n, like.dtype, like.device)[:, owners.tensor(like.device)]

    cotangents, flags = _noise_for(op, outputs), []
    outer = [None if z is None else scales(owners, z) for owners, z in zip(outputs, cotangents)]  # type: ignore[arg-type]
    with KeepRecomputed():
        plain = vjp(graph[op], [z if z is None else z * (s[0] != 0) for z, s in zip(cotangents, outer)], list(inputs))  # type: ignore[index]
        for k in range(len(next(s for s in outer if s is not None))):
            scaled = vjp(graph[op], [z if z is None else z * s[k] for z, s in zip(cotangents, outer)], list(inputs))  # type: ignore[index]
            for owners, before, after in zip(inputs.values(), plain, scaled):
                if before is not None and after is not None:
                    flags.append((before * scales(owners, before)[k] == after).all().to(op.device))
                    flags += [(before != 0).any().to(op.device)] if everywhere else []
    return torch.stack(flags).all() if flags else not everywhere


def _noise_for(op: Op, outputs: Layouts) -> list[Tensor | None]:
    found = [noise((1, *s), t, op.device) if owners else None for owners, s, t in zip(outputs, op.shapes, op.dtypes)]
    if op.kind in kinds.SELECTS and not op.dtypes[0].is_complex:
        return [z if z is None else z.mul(64).round() for z in found]  # Integers add up alike in any order.
    return found


@torch.no_grad()
def _experiment(op: LiveOp, outputs: Layouts, slots: Sequence[int], n: int) -> Layouts:
    """Zero the cotangents of some samples in each round, and see which elements turn to zero."""
    code, cotangents = Code(n), _noise_for(op, outputs)
    seen = [torch.zeros(op.input(slot).shape, dtype=torch.int32, device=op.input(slot).op.device) for slot in slots]
    takes_part = torch.tensor(code.takes_part, device=op.device)
    with KeepRecomputed():
        for k in range(code.rounds):
            masked = [
                None if owners is None or z is None else z * takes_part[k, owners.tensor(op.device)]
                for owners, z in zip(outputs, cotangents)
            ]
            for rounds, cotangent in zip(seen, vjp(op, masked, slots)):
                if cotangent is not None:
                    rounds.add_(cotangent[0].abs() > 0, alpha=1 << k)  # NaN, from 0 · inf, is not a signal.
    return [code.decode(rounds) for rounds in seen]
