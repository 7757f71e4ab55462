"""Inner products of the per-sample gradients with given directions."""

from collections.abc import Mapping
from math import isqrt

import torch
from torch import Tensor

from curvext._engine import (
    Block,
    Convolution,
    Extension,
    InputError,
    Outers,
    Reader,
    Run,
    Scratch,
    chunk_size,
    matmul,
    spans,
    whole,
    wide,
)

_SAMPLES = 64  # That share one reading of the directions.


class DirectionalGrad(Extension):
    """`grad_directional`, `[N, Q]`: gₙ·d for each of Q directions d.

    For a lookup or a linear layer, no sample's gradient is formed. With many directions and positions, small tiles of
    them are, since that takes fewer products.

    Args:
        directions: For each parameter, or its name, a tensor `[Q, *p]`. A parameter that it lacks gets zeros.
    """

    savefield, per_sample, degree, is_linear = "grad_directional", True, 1, True

    def __init__(self, directions: Mapping[Tensor, Tensor] | Mapping[str, Tensor]) -> None:
        if not isinstance(directions, Mapping) or not directions:
            raise TypeError("directions must map at least one parameter, or its name, to a tensor [Q, *p].")
        counts = {len(value) if isinstance(value, Tensor) and value.ndim else None for value in directions.values()}
        if len(counts) > 1 or None in counts:
            raise ValueError(
                "Each of directions must be a tensor [Q, *p] with the same Q. For one direction, pass d[None]."
            )
        self._count: int = counts.pop()  # type: ignore[assignment]
        self._directions = [(key, whole(direction)) for key, direction in directions.items()]

    def _states(self, run: Run, factor: float, is_merged: bool = False) -> Reader:
        names: dict[str, Tensor] = {}
        if any(isinstance(key, str) for key, _ in self._directions):
            names = {
                name: p for model in run.graph.models for name, p in model.named_parameters(remove_duplicate=False)
            }
        known, self._by_parameter = set(map(id, run.graph.all_parameters)), {}
        for key, direction in self._directions:
            parameter = run.graph.stored(names.get(key, key) if isinstance(key, str) else key)  # type: ignore[arg-type]
            if id(parameter) not in known:
                label = repr(key) if isinstance(key, str) else f"a tensor {list(getattr(key, 'shape', ()))}"
                raise InputError(
                    f"directions has {label} as a key, which is no parameter of the model. Use model.parameters()."
                )
            if direction.shape[1:] != parameter.shape:
                raise InputError(
                    f"A direction has shape {list(direction.shape)} for a parameter of shape {list(parameter.shape)}. "
                    "It must be [Q, *p]. For one direction, pass d[None]."
                )
            self._by_parameter[id(parameter)] = direction
        return super()._states(run, factor, is_merged)

    def _of(self, parameter: Tensor, like: Tensor) -> Tensor | None:
        direction = self._by_parameter.get(id(parameter))
        return None if direction is None else direction.to(like.device, like.dtype)

    def reduce(self, block: Block) -> Tensor:
        gradients = block.values[0]
        if (directions := self._of(block.parameter, gradients)) is None:
            return gradients.real.new_zeros(len(gradients), self._count)
        size = block.parameter.numel()
        return (gradients.reshape(len(gradients), size) @ directions.reshape(self._count, size).mH).real

    def reduce_outers(self, outers: Outers) -> Tensor | None:
        cotangents, (n, positions) = outers.cotangents[0], outers.inputs.shape[:2]
        if (directions := self._of(outers.parameter, cotangents)) is None or not self._count * cotangents.numel():
            return cotangents.new_zeros(n, self._count)
        left, right = (outers.inputs, cotangents) if outers.inputs_first else (cotangents, outers.inputs)
        matrices = directions.reshape(self._count, left.shape[-1], right.shape[-1])
        if self._count * positions <= 2 * positions + 3 * self._count + 16:  # As measured on a CPU.
            return _by_sides(left, right, matrices)
        return torch.cat([_by_tiles(left[i], right[i], matrices) for i in spans(n, _SAMPLES)])

    def reduce_lookups(self, outers: Outers) -> Tensor:
        cotangents = outers.cotangents[0]
        if (directions := self._of(outers.parameter, cotangents)) is None or not self._count:
            return cotangents.new_zeros(len(cotangents), self._count)
        tables = directions.reshape(self._count, len(outers.parameter), -1)
        chunks = spans(self._count, chunk_size(tables.device) // max(cotangents.numel(), 1))
        return torch.cat([(tables[i, outers.inputs] * cotangents).sum((2, 3)) for i in chunks]).T

    def _reduce_convolution(self, form: Convolution, parameter: Tensor, name: str) -> Tensor | None:
        if id(parameter) not in self._by_parameter:
            return form.maps.new_zeros(form.n, self._count, dtype=wide(form.maps.dtype))
        if self._count < 4 or not form.n:
            return None
        # Blocks might come one sample at a time, and each would read all directions from memory.
        most, scratch = max(chunk_size(form.device) // form.footprint, min(self._count // 2, _SAMPLES)), Scratch()
        blocks = (Block(form.block(slice(0, 1), i, scratch), parameter, name) for i in spans(form.n, most))
        return torch.cat([self.reduce(block) for block in blocks])


def _by_sides(left: Tensor, right: Tensor, matrices: Tensor) -> Tensor:
    """Return Σₜ lᵀDr, `[n, Q]`, from `[n, T, rows]`, `[n, T, columns]` and `[Q, rows, columns]`."""
    (n, positions, rows), parts = left.shape, []
    if rows > right.shape[-1] and positions > 1:  # The product comes out along the shorter side.
        return torch.stack(
            [(matmul(left.flatten(0, 1), each).view_as(right) * right).sum((1, 2)) for each in matrices], 1
        )
    for span in spans(len(matrices), 4 * chunk_size(left.device) // left.numel()):
        images = matmul(right.flatten(0, 1), matrices[span].flatten(0, 1).T)
        parts.append(images.view(n, positions, -1, rows).mul_(left[:, :, None]).sum((1, 3)))
    return torch.cat(parts, 1)


def _by_tiles(left: Tensor, right: Tensor, matrices: Tensor) -> Tensor:
    """Return the same from tiles of all samples' gradients, which stay in the cache while the directions pass once."""
    area, scratch = chunk_size(left.device) // (2 * len(left)), Scratch()
    total = left.new_zeros(len(matrices), len(left))
    for columns in spans(right.shape[-1], max(2 * isqrt(area), area // left.shape[-1])):
        part = right[:, :, columns].contiguous()
        for rows in spans(left.shape[-1], area // part.shape[-1]):
            shape = len(left), rows.stop - rows.start, part.shape[-1]
            tile = torch.bmm(left[:, :, rows].mT, part, out=scratch.take("tile", shape, left))
            total = total + matmul(matrices[:, rows, columns].flatten(1).contiguous(), tile.flatten(1).T)
    return total.T
