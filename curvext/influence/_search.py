"""The arithmetic of an index: its Fisher matrix, and the best rows for some queries. Both read one shard at a time."""

from collections.abc import Iterable

import torch
from torch import Tensor

from curvext._engine import chunk_size, matmul, without_autocast
from curvext.kronecker._inverse import Damping

_BLOCK = 1024  # Columns. A wider Fisher matrix is kept as diagonal blocks, so that its size is linear in the width.
_LEAST_SCALE = 1e-3  # Of a parameter's columns, relative to all.


@torch.no_grad()
def with_rows(blocks: list[Tensor], shards: Iterable[Tensor], device: torch.device) -> list[Tensor]:
    """Return the blocks of Σ rrᵀ once these rows are added. An empty list stands for zeros."""
    blocks = [block.clone() for block in blocks]
    with without_autocast():
        for rows in shards:
            parts = rows.to(device).split(len(blocks[0]) if blocks else _BLOCK, 1)
            blocks = blocks or [rows.new_zeros(part.shape[1], part.shape[1]) for part in parts]
            for block, part in zip(blocks, parts):
                block += matmul(part.T, part).cpu()
    return blocks


def through_inverse(queries: Tensor, blocks: list[Tensor], rows: int, damping: Damping, widths: list[int]) -> Tensor:
    """Return (F + damping)⁻¹q for each row q, where F is the blocks' mean over the rows."""
    sizes, solved = [len(block) for block in blocks], []
    diagonal = torch.cat([block.diagonal() for block in blocks]).double() / rows
    added = _relative(diagonal, widths, sizes[0] / rows) if damping == "auto" else torch.full_like(diagonal, damping)  # type: ignore[arg-type]
    added[diagonal == 0] = 1  # All rows are zero in these columns, so any number will do.
    for block, extra, part in zip(blocks, added.split(sizes), queries.cpu().double().split(sizes, 1)):
        root, failed = torch.linalg.cholesky_ex(block.double() / rows + extra.diag())
        if failed:
            raise ValueError(f"With damping={damping!r} the Fisher matrix is singular. Raise it, or pass 'auto'.")
        solved.append(torch.cholesky_solve(part.T, root).T)
    return torch.cat(solved, 1).to(queries.dtype).to(queries.device)


def _relative(diagonal: Tensor, widths: list[int], columns_per_row: float) -> Tensor:
    """A share of each parameter's mean eigenvalue. The fewer rows estimate the matrix, the less it is trusted."""
    means = torch.cat([part.mean().expand(len(part)) for part in diagonal.split(widths)])
    # A gradient that is mere rounding, as that of the keys' bias in attention, must not count like the others.
    return min(max(columns_per_row, 0.1), 1.0) * means.clamp(min=_LEAST_SCALE * diagonal.mean())


@torch.no_grad()
def best_rows(queries: Tensor, shards: Iterable[Tensor], k: int) -> tuple[Tensor, Tensor]:
    """Return the largest inner products of each query, `[Q, k]`, and the numbers of their rows."""
    values, ids = queries[:, :0], queries.new_zeros(len(queries), 0, dtype=torch.int64)
    start, most = 0, max(chunk_size(queries.device) // len(queries), 1024)
    with without_autocast():
        for rows in (part for shard in shards for part in shard.split(most)):
            best = matmul(queries, rows.to(queries).T).topk(min(k, len(rows)), sorted=False)
            values, ids = torch.cat([values, best.values], 1), torch.cat([ids, best.indices + start], 1)
            values, places = values.topk(min(k, values.shape[1]))
            ids, start = ids.gather(1, places), start + len(rows)
    return values, ids
