"""The layout of any call's result, by experiment: make it again with some samples changed, and see what moves."""

import warnings
from contextlib import suppress

import torch
from torch import Tensor

from curvext._engine.base.cache import get_or_compute
from curvext._engine.base.torch.tensors import version_of
from curvext._engine.samples.codes import Code, noise
from curvext._engine.samples.owners import Owners, kept_in_place, tidy
from curvext._engine.samples.tape import InputLayout, Operand, Result


def by_experiment(result: Result) -> InputLayout | None:
    """Where samples meet but the shape stays, they keep their places: mixing before the graph counts as data."""
    owned = [(operand, operand.layout) for operand in result.operands if operand.layout]
    # Integers beside floats are indices or lengths, and it is the floats that move.
    kind = min((operand.is_exact, layout.confidence) for operand, layout in owned)
    moving = {operand: layout.owners for operand, layout in owned if (operand.is_exact, layout.confidence) == kind}
    fixed = {o: o.value for o in result.operands if o not in moving and o.value is not None}
    indices = {operand: value for operand, value in fixed.items() if operand.is_exact}
    key = *result.key(), *(value.cpu().numpy().tobytes() for value in indices.values())
    # What holds for random constants holds for any. Real ones may keep samples apart by their zeros.
    owners = get_or_compute(key, lambda: _experiment(result, moving, indices))
    if owners is None and len(fixed) > len(indices):
        if any(version_of(value) != operand.version for operand, value in fixed.items()):
            return None
        owners = _experiment(result, moving, fixed)
    in_place = (kept_in_place(layout, operand.shape, result.shape) for operand, layout in moving.items())
    owners = owners or next(filter(None, in_place), None)
    return owners and InputLayout(owners, kind[1])  # type: ignore[return-value]


def _experiment(result: Result, moving: dict[Operand, Owners], fixed: dict[Operand, Tensor]) -> Owners | None:
    code = Code(1 + max(max(owners.present) for owners in moving.values()))
    # Made-up indices stay on the host, where one out of range raises an error and does not stop a device.
    makes_up_indices = any(operand.is_exact and operand not in fixed for operand in result.operands)
    device = torch.device("cpu") if makes_up_indices else next(iter(moving)).device

    def run(changed_in: int | None, least: torch.dtype | None) -> Tensor:
        def stand_in(operand: Operand) -> Tensor:
            place = operand.device if operand.device.type == "cpu" else device
            dtype = operand.dtype if least is None or operand.is_exact else torch.promote_types(operand.dtype, least)
            if operand in fixed:
                return fixed[operand].to(place, dtype, copy=True)
            values = _made_up(operand, dtype, place, seed=0)
            if operand not in moving or changed_in is None:
                return values
            is_changed = torch.tensor(code.takes_part[changed_in][moving[operand].ids], device=place)
            return torch.where(is_changed, _made_up(operand, dtype, place, seed=1), values)

        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            return result.replay(stand_in)

    # On a GPU, rows with one index are added up in any order. Rounding must then be far smaller than any influence.
    may_reorder = any(operand.is_exact for operand in fixed)
    # Under autocast the operands' types differ.
    for least in (torch.float64, torch.float32, None) if may_reorder else (None, torch.float32):
        with suppress(Exception), warnings.catch_warnings(action="ignore"):  # It may not take made-up values.
            plain, seen = run(None, least), torch.zeros((), dtype=torch.int32, device="cpu")
            for k in range(code.rounds):
                changed = run(k, least)
                rounding = 64 * torch.finfo(plain.dtype).eps if may_reorder and plain.is_floating_point() else 0
                differs = ~changed.isclose(plain, rtol=rounding, atol=0) if rounding else changed != plain
                seen = seen + (differs & ~plain.isnan()).int() * (1 << k)
            owners = code.decode(seen) if seen.shape == result.shape else None
            everyone = max(len(layout.present) for layout in moving.values())
            return tidy(owners, everyone) if owners and owners.present else None
    return None


def _made_up(operand: Operand, dtype: torch.dtype, device: torch.device, seed: int) -> Tensor:
    if operand.is_exact:
        return torch.full(operand.shape, seed, dtype=dtype, device=device)
    return noise(operand.shape, dtype, device, seed).sub_(0.5).div_(2)  # Inside (0, 1), as probabilities are.
