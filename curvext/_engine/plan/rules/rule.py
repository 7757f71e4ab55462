"""What a rule is, and the table of them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from curvext._engine.base.torch.kinds import ADDMM, BADDBMM, BMM, EXPAND, MM, MV, POINTWISE, REPEAT
from curvext._engine.forms.base import Form
from curvext._engine.graph.ops import LiveOp, Op, Shape

MakeForm = Callable[[LiveOp, int, Any, Any], Form]


@dataclass(frozen=True)
class Rule:
    """How the cotangent of an operation becomes the per-sample gradients of one of its slots.

    Attributes:
        name: What `explain` calls it.
        form: `(operation, slot, cotangents [V, *output], rows)` to the form of that slot.
        row_axes: The axes of the output over which the slot is reused, or None where the rule does not hold.
            It applies if samples differ along these axes only.
        view: The shape in which `row_axes` and `form` see the output.
        factored: Whether the form is an outer product, and so worth keeping when all samples share the rows.
        is_linear_layer: Whether its forms give the ordinary gradient too, without a call to the node.
        reads_by_row: The saved tensors that `form` reads, if all share their first axis with the output. Like
            operations can then be joined along it.
        reads_node: Whether `row_axes` looks at more than shapes and options, so that each pass must ask again.
        reads_all_outputs: Whether `form` takes a list with the cotangents of each output.
    """

    name: str
    form: MakeForm
    row_axes: Callable[[LiveOp, int], Shape | None]
    view: Callable[[Op], Shape] = attrgetter("shape")
    factored: bool = False
    is_linear_layer: bool = False
    reads_by_row: Callable[[Op, int], tuple[str, ...] | None] = lambda op, slot: None
    reads_node: bool = False
    reads_all_outputs: bool = False


_TAKE_COMPLEX = POINTWISE | {MM, ADDMM, BMM, BADDBMM, MV, EXPAND, REPEAT}
_RULES: dict[tuple[str, int | None], Rule] = {}


def rule(name: str, kinds: Iterable[str], slots: Iterable[int | None] = (None,), **fields: object) -> Callable:
    """Register a function as the `form` of a rule, for some slots of some kinds of operation. None is any slot."""

    def register(form: MakeForm) -> MakeForm:
        _RULES.update({(kind, slot): Rule(name, form, **fields) for kind in kinds for slot in slots})  # type: ignore[arg-type]
        return form

    return register


def find_rule(op: Op, slot: int) -> Rule | None:
    if op.dtypes[0].is_complex and op.kind not in _TAKE_COMPLEX:
        return None
    return _RULES.get((op.kind, slot)) or _RULES.get((op.kind, None))


def first_axis(op: Op, slot: int) -> Shape:
    return (0,)


def all_but_last(op: Op, slot: int) -> Shape:
    return tuple(range(len(op.shape) - 1))


def all_but_channels(op: Op, slot: int) -> Shape:
    return (0, *range(2, len(op.shape)))
