"""Poisson sampling, pieces, and the shape of an empty one."""

from collections import UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy import stats
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ChainDataset, DataLoader, TensorDataset

from curvext import UnsupportedError
from curvext.privacy import poisson_loader
from test.privacy.support import seeded

pytestmark = pytest.mark.no_default_device


def indices(loader):
    return [[index for piece in pieces for index in piece] for pieces in loader]


def inclusions(loader, size):
    return np.array([np.bincount(batch, minlength=size) for batch in indices(loader)])


def assert_independent_coins(drawn, rate):
    steps, size = drawn.shape
    assert drawn.max() == 1
    assert np.abs(drawn.mean(0) - rate).max() < 5 * (rate * (1 - rate) / steps) ** 0.5
    with_next_step = np.corrcoef(np.hstack([drawn[:-1], drawn[1:]]).T)
    assert np.abs(with_next_step - np.eye(2 * size)).max() < 5 / steps**0.5
    assert drawn.sum(1).var() == pytest.approx(stats.binom.var(size, rate), rel=0.15)


def test_each_sample_is_an_independent_coin():
    loader = poisson_loader(range(12), 3, piece_size=2, steps=3000, collate_fn=list, generator=seeded())
    assert_independent_coins(inclusions(loader, 12), 0.25)


def test_pieces_are_bounded_and_change_no_batch():
    whole, split = (
        list(poisson_loader(range(50), 10, piece_size=size, collate_fn=list, generator=seeded())) for size in (None, 3)
    )
    assert indices(whole) == indices(split)
    assert {len(pieces) for pieces in whole} == {1}
    for pieces in split:
        *full, last = map(len, pieces)
        assert set(full) == {3} and 0 < last <= 3 and len(pieces) == len(full) + 1


def test_an_epoch_by_default_and_new_batches_in_each():
    loader = poisson_loader(range(101), 10, collate_fn=list, generator=seeded())
    assert len(loader) == len(indices(loader)) == 11
    assert indices(loader) != indices(loader)
    assert indices(poisson_loader(range(3), 3, collate_fn=list)) == [[0, 1, 2]]


def test_the_global_seed_does_not_replay_the_batches():
    drawn = []
    for _ in range(2):
        torch.manual_seed(0)
        drawn.append(indices(poisson_loader(range(100), 50, collate_fn=list)))
    assert drawn[0] != drawn[1]


def test_a_huge_data_set_costs_nothing():
    assert 50 < len(indices(poisson_loader(range(10**12), 100, steps=1, collate_fn=list, generator=seeded()))[0]) < 150


def empty_piece(sample, collate_fn=None):
    ((piece,),) = poisson_loader([sample], 1e-12, steps=1, collate_fn=collate_fn)
    return piece


def test_an_empty_piece_has_the_structure_of_the_others():
    pair = namedtuple("Pair", "image label")
    piece = empty_piece({"pair": pair(torch.ones(2, 3), 4), "text": "private", "rest": (0.5, np.ones(2))})
    assert piece["pair"].image.shape == (0, 2, 3) and piece["pair"].label.dtype == torch.int64
    assert piece["text"] == [] and [part.shape for part in piece["rest"]] == [(0,), (0, 2)]


def test_an_empty_piece_from_any_collate_function():
    @dataclass
    class Padded:
        tokens: torch.Tensor
        count: int

    tokens = torch.ones(5)
    assert empty_piece((tokens, 1), list) == []
    assert empty_piece((tokens, 1), lambda samples: tuple(zip(*samples))) == ((), ())
    assert empty_piece(tokens, pad_sequence).shape == (5, 0)
    assert empty_piece(tokens, torch.cat).shape == (0,)
    padded = empty_piece(tokens, lambda samples: Padded(torch.stack(samples), len(samples)))
    assert (padded.tokens.shape, padded.count) == ((0, 5), 0)
    mapping = empty_piece({"x": tokens}, lambda samples: UserDict(x=torch.stack([s.pop("x") for s in samples]), size=5))
    assert (type(mapping), mapping["x"].shape, mapping["size"]) == (UserDict, (0, 5), 5)
    with pytest.raises(UnsupportedError, match="grows with the samples"):
        empty_piece(tokens, sum)


def test_an_empty_batch_of_graphs():
    data = pytest.importorskip("torch_geometric.data")
    graph = data.Data(x=torch.ones(3, 2), edge_index=torch.tensor([[0, 1], [1, 2]]), y=torch.tensor([1]))
    piece = empty_piece(graph, data.Batch.from_data_list)
    assert (piece.num_graphs, piece.x.shape, piece.edge_index.shape, piece.ptr.tolist()) == (0, (0, 2), (2, 0), [0])


def test_what_cannot_be_sampled_is_refused():
    dataset = TensorDataset(torch.ones(5))
    for wrong in (DataLoader(dataset), ChainDataset([]), iter([1])):
        with pytest.raises(TypeError, match="len"):
            poisson_loader(wrong, 1)
    for options in ({"batch_size": 6}, {"batch_size": 0}, {"piece_size": 0}, {"steps": 1.5}):
        with pytest.raises(ValueError, match=next(iter(options))):
            poisson_loader(dataset, **{"batch_size": 1} | options)
