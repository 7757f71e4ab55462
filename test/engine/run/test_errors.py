"""An error in the user's code, or a refusal, leaves the model in working order."""

import pytest

from curvext import extend, extract
from curvext.extensions import KFAC, BatchGrad, DiagGGNExact, SqrtGGNExact
from test.support import (
    Apply,
    assert_nothing_is_left_active,
    assert_works,
    batch,
    fail_once,
    mlp,
    name_of,
    refused,
    sample_losses,
)

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt], ids=name_of)
@pytest.mark.parametrize("place", ["forward", "pre-hook", "forward hook", "tensor hook", "parameter hook", "extension"])
def test_the_model_works_after_an_error(place, error):
    fail = fail_once(error)

    def layer(h):
        if place == "forward":
            fail()
        if place == "tensor hook":
            h.register_hook(fail)
        return h.tanh()

    model, (x, y) = extend(mlp(Apply(layer))), batch(2, n=4)
    register = {
        "pre-hook": model[2].register_forward_pre_hook,
        "forward hook": lambda hook: model.register_forward_hook(hook, prepend=True),
        "parameter hook": model[2].weight.register_hook,
    }
    register.get(place, id)(fail)
    with pytest.raises(error), extract(BatchGrad(), KFAC(), extension_hook=fail if place == "extension" else None):
        sample_losses(model(x), y).sum().backward()
    assert_works(model)
    assert_nothing_is_left_active()


def test_one_refused_extension_holds_back_the_others():
    model = extend(mlp())
    loss = model(batch()[0]).sin().sum()
    with refused(model, "indefinite"), extract(BatchGrad(), DiagGGNExact(), SqrtGGNExact()):
        loss.backward()
