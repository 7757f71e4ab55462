"""Whether the anchors prove a layout that is free of mixing."""

from collections.abc import Collection, Mapping, Sequence
from math import prod

from curvext._engine.base.torch import kinds
from curvext._engine.graph.ops import Edge, Op
from curvext._engine.samples.evidence import Assumption, Evidence
from curvext._engine.samples.owners import NOBODY, Owners, merged
from curvext._engine.samples.tape import Confidence, InputLayout

_UNFOLLOWED = (
    "the input could not be followed to the predictions, as after a trip through NumPy or through code that torch "
    "does not see, so their rows were assigned to the samples by shape alone"
)


def assumptions_of(
    ops: Sequence[Op],
    owners: Mapping[Edge, Owners],
    shared: Collection[Op],
    predictions: Collection[Edge],
    anchors: Mapping[Edge, InputLayout],
    evidence: Evidence,
    coupling: bool,
) -> list[Assumption] | Op:
    """Return what is left unproven, or else an operation at which the layout contradicts the input."""
    if evidence.n == 1:
        return []
    proofs: dict[Op, Confidence] = {}  # `OTHER` stands for data in an unknown layout. Constants have no entry.
    contradicted, assumptions = None, []
    for op in reversed(ops):
        proof = _inherited(op, proofs, owners, evidence) if op not in shared else None
        for edge in op.outputs:
            if (anchor := anchors.get(edge)) is None:
                continue
            if op in shared:
                assumptions.append(_shared_input(op, anchor))
            elif edge in owners and not merged([owners[edge], anchor.owners]):
                if anchor.confidence == Confidence.DEFINING:
                    return op
                contradicted = op
            elif edge in owners and anchor.owners.present & owners[edge].present:
                # Past a place where samples mix, the way down says nothing of the predictions.
                is_void = (coupling and edge not in predictions) or (
                    proof == Confidence.OTHER and op not in evidence.unexplained and anchor.owners.ids.min() == NOBODY
                )
                proof = (
                    Confidence.OTHER
                    if is_void
                    else anchor.confidence
                    if proof is None
                    else min(proof, anchor.confidence)
                )
        if proof is not None and any(edge in owners for edge in op.outputs):
            proofs[op] = proof
    confidences = [proofs.get(edge.op) for edge in predictions if prod(edge.shape)]
    if contradicted and set(confidences) - {None} != {Confidence.DEFINING}:
        return contradicted
    if Confidence.OTHER in confidences or set(confidences) == {None}:
        assumptions.append(Assumption(_UNFOLLOWED, is_about_order=True))
    return assumptions


def _inherited(
    op: Op, proofs: Mapping[Op, Confidence], owners: Mapping[Edge, Owners], evidence: Evidence
) -> Confidence | None:
    """One proven input proves an operation, unless an unproven one supplies rows of its own."""
    confidences = [proofs[source] for source in op.sources if source in proofs]
    if not confidences:
        return Confidence.OTHER if op in evidence.unexplained else None
    if Confidence.OTHER in confidences and (layout := owners.get(op.outputs[0])):
        if op.kind in kinds.JOINS and op.axes("dim", len(op.shape))[0] in layout.axes:
            return Confidence.OTHER
        scatters = op.kind in kinds.SELECTS or op.kind == kinds.IN_PLACE_ON_VIEW
        if scatters and not layout.present <= evidence.samples_below.get(op, layout.present):
            return Confidence.OTHER
    return min(confidences)


def _shared_input(op: Op, anchor: InputLayout) -> Assumption:
    if anchor.confidence == Confidence.DEFINING:
        return Assumption(
            "{where} reads one sample and all samples share its result, which was taken for common data", op
        )
    return Assumption(
        "{where} reads an input with as many rows as there are samples, and all samples share its result. It was "
        "taken for common data, such as class prompts; if its rows are the samples, the model mixes them",
        op,
    )
