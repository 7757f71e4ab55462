"""Kronecker factors of padded batches, and of weights that have no pair."""

from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from curvext import extend, extract
from curvext._engine.forms.reductions import factors
from curvext.extensions import KFLR, EmpiricalKFAC
from test.problems.base import Net
from test.support import assert_refused, results, silent, trainable

pytestmark = [pytest.mark.usefixtures("float64"), silent]


def tagger():
    def body(m, ids, attention_mask):
        h = m.conv(m.table(ids).mT).mT.tanh()
        h = torch.stack([m.step(h[:, t]) for t in range(h.shape[1])], 1)
        return m.head((m.token(h).tanh() * attention_mask[..., None]).sum(1))

    class Tagger(Net):
        def forward(self, ids, attention_mask):
            return body(self, ids, attention_mask)

    linear = {name: nn.Linear(3, 3) for name in ("step", "token", "head")}
    return extend(Tagger(None, table=nn.Embedding(5, 3), conv=nn.Conv1d(3, 3, 1), **linear))


@pytest.mark.parametrize("approx", ["expand", "reduce", "backpack"])
@pytest.mark.parametrize("given_as", ["tensor", "keyword", "position"])
def test_with_a_mask_padding_changes_nothing(given_as, approx):
    model, ids, found = tagger(), torch.randint(5, (3, 6)), []
    for length in 3, 6:
        mask = (torch.arange(length) < torch.tensor([[3], [1], [2]])).long()
        with extract(KFLR(approx=approx, mask=mask if given_as == "tensor" else "attention_mask")):
            inputs = ids[:, :length]
            output = model(inputs, attention_mask=mask) if given_as == "keyword" else model(inputs, mask)
            output.square().sum().backward()
        found.append(results(trainable(model), "kflr"))
    assert_close(*found)


def test_the_input_factor_is_the_mean_over_the_positions_that_count():
    layer, x, mask = extend(nn.Linear(3, 2)), torch.randn(4, 5, 3), torch.rand(4, 5) < 0.5
    with extract(EmpiricalKFAC(mask=mask)):
        layer(x)[mask].square().sum().backward()
    assert_close(layer.weight.kfac_emp[1], x[mask].T @ x[mask] / mask.sum())


@pytest.mark.parametrize(("mask", "phrase"), [("padding", "no tensor [N, T] as 'padding'"), ((2, 6), "3 samples")])
def test_a_mask_that_does_not_fit_is_refused(mask, phrase):
    model = tagger()
    loss = model(torch.randint(5, (3, 6)), torch.ones(3, 6)).square().sum()
    assert_refused(model, loss, KFLR(mask=mask if isinstance(mask, str) else torch.ones(mask)), phrase)


def tied_loss(model):
    return model(torch.randint(6, (4, 3))).square().sum()


@patch.object(factors, "_HUGE_BLOCK", 24**2 * 4 - 1)
def test_a_huge_block_is_announced_with_its_size_and_both_remedies_work():
    model = extend(Net(lambda m, ids: m.table(ids).tanh() @ m.table.weight.T, table=nn.Embedding(6, 4)))
    with pytest.warns(UserWarning, match="table.weight.*24 × 24.*MB.*pairs=True.*max_dim") as caught, extract(KFLR()):
        tied_loss(model).backward()
    assert len(caught) == 1
    assert [factor.shape for factor in model.table.weight.kflr] == [(24, 24)]
    with extract(KFLR(pairs=True)):
        tied_loss(model).backward()
    assert [factor.shape for factor in model.table.weight.kflr] == [(6, 6), (4, 4)]
    with pytest.warns(UserWarning, match="kept as its diagonal"), extract(KFLR(max_dim=23)):
        tied_loss(model).backward()
    assert [factor.shape for factor in model.table.weight.kflr] == [(24,)]
