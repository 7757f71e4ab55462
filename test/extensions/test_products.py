"""What `hmp`, `ggnmp` and `pchmp` take, and what they do once the parameters have changed."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from curvext import UnsupportedError, extend, extract, unextend
from curvext.extensions import GGNMP, HMP, PCHMP
from test.problems.base import Net
from test.support import batch, mlp, name_of, run, sample_losses

each_product = pytest.mark.parametrize("product", [HMP, GGNMP, PCHMP], ids=name_of)


@each_product
def test_a_single_vector(product):
    run(model := extend(mlp()), product())
    for parameter in model.parameters():
        multiply, vectors = getattr(parameter, product.savefield), torch.randn(2, *parameter.shape)
        assert_close(multiply(vectors[1]), multiply(vectors)[1])
    with pytest.raises(ValueError, match=r"Expected shape \[5, 4\] or \['V', 5, 4\], not \[20\]"):
        getattr(model[0].weight, product.savefield)(torch.ones(20))


def test_savefields_let_one_pass_give_both_modifications():
    model, (x, y), vector = extend(mlp()), batch(), torch.randn(5, 4)
    weight = model[0].weight
    with extract(PCHMP(savefield="clipped"), PCHMP(savefield="flipped", modify="abs"), HMP("whole"), GGNMP("part")):
        sample_losses(model(x), y).sum().backward()
    # |r| = 2 max(r, 0) − r
    assert_close(weight.flipped(vector), 2 * weight.clipped(vector) - weight.whole(vector))
    assert not torch.allclose(weight.part(vector), weight.whole(vector))
    assert not hasattr(weight, "pchmp") and not hasattr(copy.deepcopy(model)[0].weight, "clipped")
    assert not hasattr(unextend(model)[0].weight, "clipped")


def checkpointed():
    return Net(lambda self, x: checkpoint(self.f, x, use_reentrant=False), f=mlp())


@each_product
@pytest.mark.parametrize("make", [mlp, checkpointed])
@pytest.mark.parametrize("used_before", [False, True])
def test_a_changed_parameter_is_named_or_does_not_matter(product, make, used_before):
    model, (x, y), vector = extend(make()), batch(), torch.randn(5, 4)
    twin = copy.deepcopy(model)
    for each in model, twin:
        with extract(product()):
            sample_losses(each(x), y).sum().backward()
    (first, _, last, _), expected = model.parameters(), getattr(next(twin.parameters()), product.savefield)(vector)
    multiply = getattr(first, product.savefield)
    if used_before:
        multiply(vector)
    if make is mlp:
        first.detach().add_(1)  # Its own block does not read it.
        assert_close(multiply(vector), expected)
    last.detach().add_(1)
    with pytest.raises(UnsupportedError, match="weight was changed in place.*before the optimizer's step"):
        multiply(vector)
