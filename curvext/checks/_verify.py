"""Running the comparisons, and showing them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from textwrap import fill
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from curvext import extensions as ext
from curvext._engine import (
    Batch,
    Extension,
    ModelGraph,
    NoSecondDerivative,
    Objective,
    UnsupportedError,
    extended,
    extract,
    make_plan,
    require_extensions,
    scratch_buffers,
    table,
)
from curvext.checks._alone import Alone, NotAlone
from curvext.checks._expected import comparison
from curvext.checks._reference import Reference


class _Row(NamedTuple):
    """The outcome for one extension."""

    extension: str
    verdict: str
    error: str = "-"
    detail: str = ""


class Report:
    """Printable, and true if no extension differs from its reference or is refused."""

    def __init__(self, rows: list[_Row], tolerance: float, caveats: Sequence[str] = ()) -> None:
        self._rows, self._tolerance, self._caveats = rows, tolerance, caveats

    def __bool__(self) -> bool:
        return all(row.verdict not in ("DIFFERS", "REFUSED") for row in self._rows)

    def __repr__(self) -> str:
        summary = "All that can be compared agrees" if self else "Not all agree"
        header = ["extension", "verdict", "largest error", "where"]
        body = table(header, [row if row.error != "-" else row._replace(detail="") for row in self._rows])
        notes = (fill(f"{row.extension}: {row.detail}", 100) for row in self._rows if row.error == "-")
        body = "\n\n".join([body, *notes, *(fill(caveat, 100) for caveat in self._caveats)])
        return f"{body}\n\n{summary} with plain autograd, to a relative tolerance of {self._tolerance:.0e}."


def verify(
    model: nn.Module, loss_fn: Callable[[Any, Any], Tensor], inputs: Any, targets: Any, *extensions: Extension
) -> Report:
    """Compare extensions with plain autograd on one batch, and return a printable report that is true if all agree.

    The reference is the model run on each sample alone, so use a small batch. Where that is not defined, as under
    dropout, it is a backward pass per sample through the batch's graph, and the report says so. First-order results
    are compared whole. Curvature is compared at two diagonal entries per parameter, from finite differences where
    autograd may have no second derivative, and sampled curvature with the same random columns. Approximations (pairs
    of Kronecker factors, `KFRA`, `PCHMP`) have no reference. The model, its results and the random generator are left
    as they were.

    Args:
        model: With or without `extend`.
        loss_fn: Called as `loss_fn(output, targets)`.
        inputs: A dict reaches the model as `**inputs`, a tuple as `*inputs`.
        targets: Whatever `loss_fn` takes.
        *extensions: `BatchGrad()` if none is given.
    """
    require_extensions(extensions)
    extensions = extensions or (ext.BatchGrad(),)
    parameters = [p for p in model.parameters() if p.requires_grad]
    if not parameters:
        raise ValueError("The model has no trainable parameter, so there is nothing to verify.")
    is_first_order = all(_is_first_order(extension) for extension in extensions)
    batch = Batch.load((inputs, targets), parameters[0].device)
    if batch.samples == 0:
        raise ValueError("The batch is empty, so there is nothing to verify. Pass a few samples.")
    with _left_as_it_was(model), nullcontext() if is_first_order else sdpa_kernel(SDPBackend.MATH):
        with extended(model):
            loss = batch.loss(model, loss_fn)
        graph = ModelGraph([loss], parameters)
        dtypes = {dtype for op in graph.ops for dtype in op.dtypes if dtype.is_floating_point}
        tolerance, caveats = 3 * max(torch.finfo(dtype).eps for dtype in dtypes) ** 0.5, []
        try:
            plan = make_plan(graph := ModelGraph([loss], parameters))
        except UnsupportedError as refusal:
            return Report([_Row(type(e).__name__, "REFUSED", detail=str(refusal)) for e in extensions], tolerance)
        try:
            alone = Alone(model, loss_fn, batch, graph, loss, tolerance)
        except NotAlone as cause:
            alone = None
            caveats.append(
                "Not checked: which rows belong to which sample. The model could not be run on each sample alone, "
                f"since {cause}. So the reference takes over the layout that explain shows"
                + (", which is assumed." if plan.assumptions else ".")
            )
        reference = Reference(Objective(graph, plan, [torch.ones_like(loss)]), alone)
        rows = [_judge(extension, loss, reference, tolerance) for extension in extensions]
        if alone and alone.used_differences:
            caveats.append("Curvature was compared with finite differences, to the square root of the tolerance.")
        return Report(rows, tolerance, caveats)


@contextmanager
def _left_as_it_was(model: nn.Module) -> Iterator[None]:
    before = [(vars(p), dict(vars(p))) for p in model.parameters()]
    try:
        with scratch_buffers(model), torch.random.fork_rng():
            yield
    finally:
        for attributes, saved in before:
            attributes.clear()
            attributes.update(saved)


def _is_first_order(extension: Extension) -> bool:
    """Tell whether its reference needs no second derivative of the model."""
    return extension.source in ("gradient", "jacobian")


def _judge(extension: Extension, loss: Tensor, reference: Reference, tolerance: float) -> _Row:
    label, graph = type(extension).__name__, reference.graph
    reference.begin()
    try:
        with (
            torch.random.fork_rng(),
            extract(extension),
            graph.shielded(),
        ):  # The reference then draws the same columns.
            torch.autograd.grad(loss, graph.parameters, retain_graph=True, allow_unused=True)
    except UnsupportedError as refusal:
        return _Row(label, "REFUSED", detail=str(refusal))
    results = [vars(p).pop(extension.savefield) for p in graph.parameters]
    try:
        pairs = [comparison(extension, result, index, reference) for index, result in enumerate(results)]
        compared = {name: pair for name, pair in zip(graph.names, pairs) if pair}
    except NoSecondDerivative as lack:
        return _Row(label, "not compared", detail=str(lack))
    if not compared:
        return _Row(label, "not compared", detail="An approximation has no reference.")
    if name := next((name for name, (got, want) in compared.items() if got.shape != want.shape), ""):
        shapes = (list(tensor.shape) for tensor in compared[name])
        return _Row(label, "DIFFERS", detail="{} has shape {}, and its reference {}.".format(name, *shapes))
    if reference.alone and reference.alone.used_differences and not _is_first_order(extension):
        tolerance **= 0.5
    # Some true values are zero, and then only the other parameters give a scale for rounding.
    floor = 1e-3 * max(float(want.norm()) for _, want in compared.values()) + torch.finfo().tiny
    errors = {name: (got.to(want) - want).norm() / (want.norm() + floor) for name, (got, want) in compared.items()}
    name = max(errors, key=lambda name: float(errors[name].nan_to_num(torch.inf)))
    skipped = f"; {len(results) - len(compared)} approximations not compared" if len(compared) < len(results) else ""
    return _Row(label, "agrees" if errors[name] <= tolerance else "DIFFERS", f"{errors[name]:.1e}", name + skipped)
