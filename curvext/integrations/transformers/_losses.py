"""The loss that a model gives for each item alone, from the logits of a batch where those reproduce it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from curvext._engine import UnsupportedError, disable, evaluation_mode, unintercepted
from curvext.integrations.transformers._head import losses_from_head
from curvext.integrations.transformers._made_up import Column, Outline, made_up, outline_of
from curvext.integrations.transformers._rows import IGNORED, ItemRows
from curvext.privacy._snapshot import leaving_no_trace

_LABELS = "labels", "shift_labels"
_LENGTHS = 5, 6, 7  # Any table of positions has so many.
Formula = Callable[[Tensor, ItemRows, float], Tensor]  # From logits, the batch and the label smoothing to `[count]`.


class OwnLoss:
    """Finds out on made-up items how a model's loss follows from its logits, once for each set of inputs."""

    def __init__(self, place: Callable[[ItemRows], ItemRows], smoothing: float) -> None:
        self._place, self._smoothing = place, smoothing
        self._found: dict[frozenset, _Finding | None] = {}

    def __call__(self, model: nn.Module, rows: ItemRows) -> Tensor:
        finding = self._finding(model, rows)
        if finding == _Finding(_next_tokens, needs_labels=False):
            terms = next_token_losses(model, rows, rows["labels"], self._smoothing)
            return _mean_over_scored(terms, _shifted(_on_all_positions(rows["labels"], terms)), rows)
        if finding:
            logits = _logits(model, rows, finding.needs_labels)
            return finding.formula(logits, rows, self._smoothing)
        if self._smoothing:
            raise UnsupportedError(
                "label_smoothing_factor needs a loss that is the cross-entropy of the model's logits and 'labels', "
                "and this model's is not. Leave it out, or override sample_losses."
            )
        if rows.count > 1:
            raise UnsupportedError("This model's loss does not follow from its logits. Pass one item at a time.")
        if (loss := _loss_in(model(**rows))) is None:
            raise UnsupportedError(
                f"The model returns no loss for the inputs {list(rows)}. If they lack 'labels', use a collator that "
                "adds them, such as DataCollatorForLanguageModeling(tokenizer, mlm=False). Or override sample_losses."
            )
        return loss.reshape(1)

    def _finding(self, model: nn.Module, rows: ItemRows) -> "_Finding | None":
        inputs = {name: value for name, value in rows.items() if not isinstance(value, bool)}  # Such as `use_cache`.
        if "labels" not in inputs or (outline := outline_of([ItemRows(inputs, rows.owners)])) is None:
            return None
        key = frozenset((name, dtype) for name, dtype, *_ in outline if name not in ("attention_mask", "position_ids"))
        if key not in self._found:
            self._found[key] = None
            with (
                unintercepted(),
                disable(),
                torch.no_grad(),
                evaluation_mode(model),
                leaving_no_trace(model),
                suppress(Exception),  # The model may not take made-up values.
            ):
                self._found[key] = self._find(model, _of_one_item(outline, rows.count))
        return self._found[key]

    def _find(self, model: nn.Module, outline: Outline) -> "_Finding | None":
        rows = self._place(made_up(outline, _LENGTHS[0], 0, model))
        logits, needs_labels = _logits(model, rows, True), True
        with suppress(Exception):  # Its own loss would take time and memory.
            needs_labels = not torch.allclose(_logits(model, rows, False), logits)
        formulas = list(_FORMULAS)
        for seed, length in enumerate(_LENGTHS):
            rows = self._place(made_up(outline, length, seed, model, classes=max(logits.shape[-1], 2)))
            if seed and "attention_mask" in rows:  # Items may come padded, and some losses read the mask.
                rows["attention_mask"][..., -1] = 0
            output = model(**rows)
            if _has_auxiliary_loss(output):
                return None
            logits, own = _logits_in(output), _loss_in(output)
            formulas = [formula for formula in formulas if _reproduces(formula, logits, rows, own)]
        return _Finding(formulas[0], needs_labels) if len(formulas) == 1 else None


class _Finding(NamedTuple):
    formula: Formula
    needs_labels: bool


def _of_one_item(outline: Outline, count: int) -> Outline:
    """Texts get lengths of our choice, so that the batch that gave the outline decides nothing."""
    main = outline[0]
    length = main.shape[1:2] if main.name.endswith("input_ids") else None

    def is_text(name: str, dtype: torch.dtype, shape: tuple) -> bool:
        if name in _LABELS or name.startswith("decoder_"):
            return len(shape) == 2 and not dtype.is_floating_point and length is not None
        return shape[1:2] == length

    return tuple(
        Column(name, dtype, (max(shape[0] // count, 1), *shape[1:]), is_text(name, dtype, shape))
        for name, dtype, shape, _ in outline
    )


def _has_auxiliary_loss(output: Any) -> bool:
    """A router's balancing loss may be too small to show in half precision."""
    return isinstance(output, Mapping) and isinstance(output.get("aux_loss"), Tensor)


def _reproduces(formula: Formula, logits: Tensor, rows: ItemRows, own: Tensor | None) -> bool:
    if own is None:  # Then only the labels can tell.
        is_real = rows["labels"].is_floating_point()
        return logits.ndim < 3 and formula is (_squares if logits[0].numel() == 1 else _flags if is_real else _classes)
    with suppress(Exception):
        tolerance = max(2 * torch.finfo(own.dtype).eps, 1e-5)
        return bool((formula(logits, rows, 0.0) - own).abs() <= tolerance * own.abs())
    return False


def _loss_in(output: Any) -> Tensor | None:
    if isinstance(output, Mapping):
        output = output.get("loss")
    elif isinstance(output, tuple | list):
        output = output[0]
    return output if isinstance(output, Tensor) and output.numel() == 1 and output.ndim < 2 else None


def _logits_in(output: Any) -> Tensor:
    if isinstance(output, Mapping):
        output = output["logits"]
    elif isinstance(output, tuple | list):
        output = output[_loss_in(output) is not None]
    return output.to(torch.promote_types(output.dtype, torch.float32))


def _logits(model: nn.Module, rows: ItemRows, with_labels: bool) -> Tensor:
    return _logits_in(model(**{key: value for key, value in rows.items() if with_labels or key not in _LABELS}))


def next_token_losses(model: nn.Module, rows: ItemRows, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """Return `[R, T]`: at each position the cross-entropy of the next one's label, or zero if that is ignored."""

    def targets(positions: Tensor) -> Tensor:
        return _shifted(_on_all_positions(labels, positions))

    if (terms := losses_from_head(model, partial(_logits, model, rows, False), targets, smoothing)) is not None:
        return terms
    logits = _logits(model, rows, with_labels=False)
    return _cross_entropies(logits, targets(logits), smoothing)


def _on_all_positions(labels: Tensor, logits: Tensor) -> Tensor:
    """Prompt tuning puts positions in front, which have no label."""
    return F.pad(labels.to(logits.device, torch.long), (logits.shape[1] - labels.shape[1], 0), value=IGNORED)


def _shifted(labels: Tensor) -> Tensor:
    """Moving the labels spares a copy of the logits."""
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED)


def _cross_entropies(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    terms = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none", label_smoothing=smoothing)
    return terms.view(labels.shape)


def _mean_over_tokens(logits: Tensor, labels: Tensor, rows: ItemRows, smoothing: float) -> Tensor:
    return _mean_over_scored(_cross_entropies(logits, labels, smoothing), labels, rows)


def _mean_over_scored(terms: Tensor, labels: Tensor, rows: ItemRows) -> Tensor:
    return rows.sums(terms) / rows.sums((labels != IGNORED).long()).clamp(min=1)


def _tokens(logits: Tensor, rows: ItemRows, smoothing: float) -> Tensor:
    return _mean_over_tokens(logits, _on_all_positions(rows["labels"], logits), rows, smoothing)


def _next_tokens(logits: Tensor, rows: ItemRows, smoothing: float) -> Tensor:
    return _mean_over_tokens(logits, _shifted(_on_all_positions(rows["labels"], logits)), rows, smoothing)


def _given_next_tokens(logits: Tensor, rows: ItemRows, smoothing: float) -> Tensor:
    return _mean_over_tokens(logits, _on_all_positions(rows["shift_labels"], logits), rows, smoothing)


def _classes(logits: Tensor, rows: ItemRows, smoothing: float) -> Tensor:
    labels = rows["labels"].to(logits.device, torch.long).reshape(len(logits), 1)
    return _mean_over_tokens(logits[:, None], labels, rows, smoothing)


def _mean(terms: Tensor, rows: ItemRows) -> Tensor:
    return rows.sums(terms) / rows.sums(torch.ones_like(terms))


def _squares(logits: Tensor, rows: ItemRows, smoothing: float) -> Tensor:
    return _mean(F.mse_loss(logits, rows["labels"].to(logits).reshape(logits.shape), reduction="none"), rows)


def _flags(logits: Tensor, rows: ItemRows, smoothing: float) -> Tensor:
    return _mean(F.binary_cross_entropy_with_logits(logits, rows["labels"].to(logits), reduction="none"), rows)


_FORMULAS = _tokens, _next_tokens, _given_next_tokens, _classes, _squares, _flags
