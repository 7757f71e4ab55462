"""The stored index, against projections of one big batch."""

import copy
import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from curvext import accumulate
from curvext.extensions import ProjectedGrad
from curvext.influence import Index, _search, _shards, scores
from curvext.kronecker import ekfac
from test.engine.drivers.problems import cut, problem
from test.influence.test_scores import summed
from test.problems.base import Net
from test.support import damped

pytestmark = pytest.mark.usefixtures("float64")

STORED = Path(__file__).parents[1] / "stored" / "index_v1"


def rows_of(model, loss_fn, x, y, dim=4, seed=0):
    found = accumulate(model, summed(loss_fn), [(x, y)], ProjectedGrad(dim, seed))["grad_projected"]
    return torch.cat([found[name] for name, _ in model.named_parameters()], 1)


def table(index, queries, **options):
    """Return all scores, `[Q, N]`."""
    values, ids = index.search(queries, len(index), **options)
    assert (values.diff() <= 0).all()
    return values.gather(1, ids.argsort())


@pytest.fixture
def case(tmp_path):
    model, loss_fn, x, y = problem()
    index = Index.create(tmp_path, model, loss_fn, 4)
    index.add(cut(x, y))
    return index, model, loss_fn, x, y


@pytest.mark.parametrize("name", ["classifier", "masked", "images", "tokens"])
def test_rows_depend_on_neither_batches_nor_calls_nor_names(name, tmp_path):
    """The losses are means, and one call has only ignored labels."""
    model, loss_fn, x, y = problem(name)
    rows, index = rows_of(model, loss_fn, x, y, seed=3), Index.create(tmp_path, model, loss_fn, 4, seed=3)
    wrapped = nn.Sequential(copy.deepcopy(model).requires_grad_(False), nn.Dropout()).train()
    reopened = Index.open(tmp_path, wrapped, loss_fn)
    added = [(index, reopened)[turn % 2].add(iter([batch])) for turn, batch in enumerate(cut(x, y))]
    assert [each for ids in added for each in ids] == list(range(len(index))) == list(range(len(x)))
    assert_close(table(reopened, [(x, y)], curvature=False), rows @ rows.T)
    assert_close(table(index, cut(x, y), damping=0.1), rows @ damped(rows.T @ rows / len(x), 0.1).inverse() @ rows.T)
    assert wrapped.training and not any(p.requires_grad or p.grad is not None for p in wrapped.parameters())


def test_a_wide_convolution_keeps_its_projection_under_another_name(tmp_path):
    model, batch = nn.Conv1d(3, 8, 2), [(torch.randn(2, 3, 5), torch.randn(2, 8, 4))]
    Index.create(tmp_path, model, F.mse_loss, 4).add(batch)
    found = [Index.open(tmp_path, each, F.mse_loss).search(batch) for each in (model, nn.Sequential(model))]
    assert_close(*found)


def test_the_best_rows_come_from_many_shards_and_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(_shards, "SHARD_BYTES", 1)
    monkeypatch.setattr(_search, "_BLOCK", 8)
    model, loss_fn, x, y = problem()
    index, rows = Index.create(tmp_path, model, loss_fn, 4), rows_of(model, loss_fn, x, y)
    index.add(cut(x, y))
    fisher = torch.block_diag(*(part.T @ part / 10 for part in rows.split(8, 1)))
    scales = torch.cat([part.square().mean().expand(part.shape[1]) for part in rows.split(4, 1)])
    expected = rows[:2] @ (fisher + 8 / 10 * scales.diag()).inverse() @ rows.T
    values, ids = index.search([(x[:2], y[:2])], k=3)
    assert_close(values, expected.topk(3).values)
    assert_close(expected.gather(1, ids), values)
    assert len(list(tmp_path.glob("*.safetensors"))) == 4 + 1


def test_reranking_gives_exact_scores_for_each_querys_candidates(case):
    index, model, loss_fn, x, y = case
    blocks, queries = ekfac(model, loss_fn, cut(x, y)), [(x[:3], None)]
    options = {"query_loss_fn": lambda out, _: out[:, 0].sum(), "damping": "auto"}
    exact, (_, candidates) = (
        scores(model, loss_fn, [(x, y)], queries, curvature=blocks, **options),
        index.search(queries, 6, **options),
    )
    values, ids = index.search(
        iter(queries), 2, rerank=blocks, fetch=lambda ids: [(x[ids], y[ids])], candidates=6, **options
    )
    assert_close(values, exact.gather(1, candidates).topk(2).values)
    assert_close(exact.gather(1, ids), values)


class Killed(BaseException):
    pass


def test_an_add_that_is_killed_at_any_write_loses_nothing_and_can_be_repeated(case, tmp_path, monkeypatch):
    index, model, loss_fn, x, y = case
    monkeypatch.setattr(_shards, "SHARD_BYTES", 1)
    rows, more, sync = rows_of(model, loss_fn, x, y), cut(x, y, 5), os.fsync

    def kill(writes, file):
        if next(writes, None) is None:
            os.ftruncate(file, 20)
            raise Killed
        sync(file)

    for writes in range(4):  # Two shards, the Fisher matrix and the manifest.
        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(os, "fsync", partial(kill, iter(range(writes))))
            index.add(more)
        assert_close(table(Index.open(tmp_path, model, loss_fn), [(x, y)], curvature=False), rows @ rows.T)
    assert index.add(more) == range(10, 20)
    expected = rows @ damped(rows.T @ rows / 10, 1).inverse() @ rows.T
    assert_close(table(index, [(x, y)], damping=1), expected.repeat(1, 2))
    assert len([path for path in tmp_path.iterdir() if not path.name.startswith("index.")]) == 3 + 1


@pytest.mark.parametrize(("factor", "computed"), [(1, [1, 4]), (2, [1, 2, 3, 4])], ids=["same loss", "another loss"])
def test_a_build_resumes_from_the_batches_that_were_saved(tmp_path, monkeypatch, factor, computed):
    monkeypatch.setattr(_shards, "SHARD_BYTES", 1)
    model, x, y, sizes = nn.Linear(3, 2), torch.randn(10, 3), torch.randn(10, 2), []
    batches, rows = cut(x, y, (1, 2, 3, 4)), rows_of(model, nn.MSELoss(), x, y)

    def interrupted():
        yield from batches[:3]
        raise Killed

    def loss_fn(out, y):
        sizes.append(len(y))
        return factor * F.mse_loss(out, y, reduction="sum")

    with pytest.raises(Killed):
        Index.create(tmp_path, model, F.mse_loss, 4).add(interrupted())
    index = Index.open(tmp_path, model, loss_fn, reduction="sum")
    assert len(index) == 0
    index.add(batches)
    assert sizes == computed
    assert_close(table(index, [(x, y)], curvature=False), factor**2 * rows @ rows.T)


def test_another_model_is_refused(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    index, batch = Index.create(tmp_path, model, F.mse_loss, params=[model[2].weight]), [(torch.ones(2, 3),) * 2]
    trained = copy.deepcopy(model)
    trained(torch.randn(4, 3))
    for other in trained, nn.Sequential(*list(model)[::-1]), model[2]:
        with pytest.raises(ValueError, match="not those that the index"):
            Index.open(tmp_path, other, F.mse_loss)
    index.add(batch)
    model[0].bias.data[0] += 1e-3
    for use in index.add, index.search:
        with pytest.raises(ValueError, match="not those that the index"):
            use(batch)


@pytest.mark.parametrize("pattern", ["0*", "fisher*", "index.json"])
@pytest.mark.parametrize("change", [lambda old: old[:-9], lambda old: old[:-9] + bytes([old[-9] ^ 1]) + old[-8:]])
def test_damage_is_named(case, tmp_path, pattern, change):
    _, model, loss_fn, *_ = case
    (file,) = tmp_path.glob(pattern)
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(ValueError, match=f"damaged: {file.name}"):
        Index.open(tmp_path, model, loss_fn)


def test_bad_input_is_explained_and_loses_nothing(case, tmp_path):
    index, model, loss_fn, x, y = case
    before, blocks = index.search([(x, y)], 99), ekfac(model, loss_fn, [(x, y)])
    for error, phrase, call in [
        (FileExistsError, "Index.open", lambda: Index.create(tmp_path, model, loss_fn)),
        (FileNotFoundError, "Index.create", lambda: Index.open(tmp_path / "other", model, loss_fn)),
        (ValueError, "is empty. Call add", lambda: Index.create(tmp_path / "new", model, loss_fn).search([(x, y)])),
        (ValueError, "`train` is empty", lambda: index.add([])),
        (ValueError, "NaN", lambda: index.add([(x, y), (x * torch.nan, y)])),
        (ValueError, "k must be", lambda: index.search([(x, y)], 0)),
        (ValueError, "singular", lambda: index.search([(x, y)], damping=0)),
        (TypeError, "as `rerank`", lambda: index.search([(x, y)], curvature=blocks)),
        (ValueError, "pass both", lambda: index.search([(x, y)], rerank=blocks)),
        (ValueError, "gave 2 samples", lambda: index.search([(x, y)], rerank=blocks, fetch=lambda _: [(x[:2], y[:2])])),
    ]:
        with pytest.raises(error, match=phrase):
            call()
    assert_close(index.search([(x, y)], 99), before)

    manifest = json.loads((tmp_path / "index.json").read_text())
    next(tmp_path.glob("0*")).unlink()
    with pytest.raises(ValueError, match="damaged"):
        index.search([(x, y)])
    for content, phrase in (manifest, "is missing"), (manifest | {"version": 2}, "Upgrade"), ([], "not that of a"):
        (tmp_path / "index.json").write_text(json.dumps(content))
        with pytest.raises(ValueError, match=phrase):
            Index.open(tmp_path, model, loss_fn)


def stored_problem():
    """Its numbers are exact in any dtype."""
    model = Net(lambda self, x: self.head(self.table(x).tanh().mean(1)), table=nn.Embedding(5, 4), head=nn.Linear(4, 3))
    for p in model.parameters():
        p.data = (torch.arange(p.numel()).view_as(p) * 5 % 7 - 3) / 4
    return model, torch.arange(12).view(6, 2).square() % 5, torch.arange(6) % 3


def test_an_index_of_the_first_format_opens_and_grows(tmp_path):
    """It was made in float32, with `dim=4`, from the first four samples."""
    model, x, y = stored_problem()
    index = Index.open(shutil.copytree(STORED, tmp_path / "index"), model, F.cross_entropy)
    assert index.add([(x[4:], y[4:])]) == range(4, 6)
    rows = rows_of(model, F.cross_entropy, x, y)
    expected = rows @ damped(rows.T @ rows / 6, 0.1).inverse() @ rows.T
    assert_close(table(index, [(x, y)], damping=0.1), expected, rtol=1e-4, atol=1e-4)
