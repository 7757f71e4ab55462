"""Random layer shapes and random graphs give no wrong or missing value, whichever route their size would choose."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from curvext._engine.forms import factored, ragged
from curvext._engine.forms.kernels import correlation, matmul, memory, moment
from curvext._engine.forms.reductions import statistics
from test import devices
from test.problems import PROBLEMS
from test.problems.base import InputFirst, Net, chain, classify, parameter
from test.support import seeded
from test.trial import FIRST_ORDER, Trial

pytestmark = pytest.mark.no_default_device

chunks = st.sampled_from([2**20, 256, 16])
both_routes = pytest.mark.parametrize("as_large", [False, True], ids=["small", "as_large"])
approximations = st.sampled_from(["expand", "reduce", "backpack"])


def projected(trunk, x):
    """Classify by a fixed random projection, which keeps the head out of the way."""
    with torch.no_grad():
        hidden = trunk(x)
    width, size = hidden[0].numel(), max(float(hidden.abs().max()), 1)  # A saturated tanh has no digits in float32.
    projection = torch.randn(width, 3) / width**0.5
    model = Net(lambda m, x: (m.trunk(x).flatten(1) / size).tanh() @ m.projection, trunk=trunk)
    model.register_buffer("projection", projection)
    return classify(model, x, n=len(x))


@contextmanager
def routes_of_large_layers():
    """Take oneDNN's products, single gradients, correlations and strips, at sizes that the reference can check."""
    with (
        patch.multiple(matmul, _LEAST_WORK=1, _FEWEST_ROWS=2, _IS_ONEDNN_FASTER=torch.backends.mkldnn.is_available()),
        patch.multiple(correlation, _FEWEST_PATCHES=0),
        patch.multiple(factored, _WORK_PER_THREAD=0),
        patch.dict(ragged._WORTH_A_CALL, {devices.chosen.type: 0}),
        patch.multiple(moment, _STRIP=7),
        patch.multiple(statistics, _LARGE=1),
    ):
        yield


def check(make, chunk, approx=None, as_large=False):
    trial = Trial(make, float32=as_large)
    with (
        patch.dict(memory._CHUNK, {devices.chosen.type: chunk}),
        routes_of_large_layers() if as_large else nullcontext(),
    ):
        for kind in FIRST_ORDER:
            trial.check_first_order(kind)
        trial.check_clipping()
        trial.check_ggn_diagonal()
        if approx:
            trial.check_kronecker(approx)


@st.composite
def convolutions(draw, transposed, dims=(1, 2, 3), channels=(1, 2, 3), strides=(1, 2, 3), most_groups=3):
    """Return a layer's type, its options and the size of an input that it fits."""
    ndim, groups = draw(st.sampled_from(dims)), draw(st.integers(1, most_groups))

    def each(values):
        return tuple(draw(st.sampled_from(values)) for _ in range(ndim))

    kernel, stride, dilation, padding = each((1, 2, 3)[: 5 - ndim]), each(strides), each((1, 2)), each((0, 1, 2))
    options = {"kernel_size": kernel, "stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    options |= {
        "in_channels": groups * draw(st.sampled_from(channels)),
        "out_channels": groups * draw(st.integers(1, 2)),
    }
    options["bias"] = draw(st.booleans())
    if transposed:
        options["output_padding"] = tuple(draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation))
        smallest = [2 * p // s + 1 + bool(2 * p % s) for p, s in zip(padding, stride)]
    else:
        options["padding_mode"] = draw(st.sampled_from(["zeros", "zeros", "reflect", "replicate", "circular"]))
        smallest = [max((k - 1) * d + 1, p + 1) for k, d, p in zip(kernel, dilation, padding)]
        if set(stride) == {1} and draw(st.booleans()):
            options["padding"] = "same"
    size = [least + extra for least, extra in zip(smallest, each(range(5 - ndim)))]
    return getattr(nn, f"Conv{'Transpose' * transposed}{ndim}d"), options, size


FAMILIES = {
    "plain": convolutions(False),
    "transposed": convolutions(True),
    "samples_as_groups": convolutions(False, dims=(1, 2), channels=(8,), most_groups=1),
    "moments_by_correlation": convolutions(False, dims=(1, 2), channels=(16, 17), strides=(1,), most_groups=2),
}


@both_routes
@pytest.mark.parametrize("family", FAMILIES)
@settings(seeded, max_examples=25)
@given(st.data(), st.integers(1, 3), chunks, approximations)
def test_convolutions(as_large, family, data, n, chunk, approx):
    kind, options, size = data.draw(FAMILIES[family])
    check(lambda: projected(kind(**options), torch.randn(n, options["in_channels"], *size)), chunk, approx, as_large)


@pytest.mark.parametrize("options", [{"padding": 1}, {"padding": (2, 1), "dilation": (2, 1), "groups": 2}], ids=str)
def test_correlations_at_the_corners_of_an_image(options):
    """Two margins overlap there, which few random layers reach."""
    channels = 16 * options.get("groups", 1)
    check(
        lambda: projected(nn.Conv2d(channels, 2, 3, **options), torch.randn(2, channels, 4, 3)), 2**20, "expand", True
    )


@both_routes
@pytest.mark.parametrize("chunk", [2**20, 4])
@pytest.mark.parametrize("approx", ["expand", "reduce"])
def test_negative_curvature_keeps_its_sign(as_large, chunk, approx):
    check(PROBLEMS["indefinite_loss_over_positions"], chunk, approx, as_large)


@both_routes
@settings(seeded, max_examples=25)
@given(
    st.sampled_from([nn.Linear, InputFirst]),
    st.tuples(st.sampled_from([1, 3, 20]), st.sampled_from([1, 3, 20])),
    st.lists(st.integers(1, 3), min_size=1, max_size=3),
    chunks,
    approximations,
)
@example(nn.Linear, (20, 20), [3, 2], 16, "expand")  # Norms and inner products by Gram matrices.
@example(nn.Linear, (200, 2), [3, 2], 2**20, "expand")  # A factor of several strips.
@example(nn.Linear, (200, 170), [2, 60], 2**20, None)  # Blocks large enough to be taken one by one.
def test_linear_layers(as_large, kind, widths, leading, chunk, approx):
    check(lambda: projected(kind(*widths), torch.randn(*leading, widths[0])), chunk, approx, as_large)


class FrozenScaledLinear(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.requires_grad_(False)

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight.T, alpha=-0.7)


@both_routes
@pytest.mark.parametrize("kind", [nn.Linear, InputFirst, FrozenScaledLinear])
@settings(seeded, max_examples=5)
@given(st.integers(1, 4), st.sampled_from([1, 3, 20]), st.sampled_from([1, 3, 20]))
@example(3, 200, 4)  # A matrix of several strips.
def test_kfra_through_matrix_products(as_large, kind, n, inputs, outputs):
    def make():
        return chain(nn.Linear(2, inputs), nn.Tanh(), kind(inputs, outputs), x=torch.randn(n, 2))

    with routes_of_large_layers() if as_large else nullcontext():
        Trial(make, float32=as_large).check_kfra()


@settings(seeded, max_examples=15)
@given(st.integers(2, 5), st.lists(st.integers(1, 4), min_size=1, max_size=3), st.booleans(), chunks, approximations)
def test_embeddings(height, shape, padded, chunk, approx):
    def make():
        return projected(nn.Embedding(height, 3, padding_idx=0 if padded else None), torch.randint(height, shape))

    check(make, chunk, approx)


@both_routes
@settings(seeded, max_examples=10)
@given(st.integers(1, 3), st.integers(1, 2), st.lists(st.integers(3, 4), min_size=1, max_size=2), chunks)
def test_group_norm(as_large, groups, channels, size, chunk):
    def make():
        return projected(nn.GroupNorm(groups, groups * channels), torch.randn(3, groups * channels, *size))

    check(make, chunk, "expand", as_large)


def along(axis, function):
    return lambda x: function(x.movedim(axis, -1)).movedim(-1, axis)


# Each takes the layers of its step, a tensor with all three sizes equal, the sample axis and the other two axes.
STEPS = {
    "linear": lambda m, x, n, i, j: along(i, m.linear)(x).tanh(),
    "residual": lambda m, x, n, i, j: x + along(j, m.linear)(x).sin(),
    "folded": lambda m, x, n, i, j: along(i, lambda y: m.linear(y.flatten(0, 1)).view(y.shape))(x),
    "norm": lambda m, x, n, i, j: along(i, m.norm)(x),
    "convolution": lambda m, x, n, i, j: m.conv(x.permute(n, i, j)).movedim((0, 1, 2), (n, i, j)),
    "scale": lambda m, x, n, i, j: along(i, lambda y: y * m.scale)(x),
    "softmax": lambda m, x, n, i, j: x.softmax(i),
    "centre": lambda m, x, n, i, j: x - 0.5 * x.mean(j, keepdim=True),
    "running_sum": lambda m, x, n, i, j: x.cumsum(i),
    "split_and_join": lambda m, x, n, i, j: torch.cat(x.split(2, i)[::-1], i),
    "loop_over_samples": lambda m, x, n, i, j: torch.stack([m.linear(y) for y in x.unbind(n)], n),
    "reversed_samples": lambda m, x, n, i, j: along(i, m.linear)(x.flip(n)).flip(n),
    "attention": lambda m, x, n, i, j: F.scaled_dot_product_attention(*[x.movedim(n, 0)] * 3).movedim(0, n),
}


@settings(seeded, max_examples=60)
@given(
    st.lists(st.tuples(st.sampled_from(list(STEPS)), st.permutations(range(3)), st.integers(0, 1)), max_size=5), chunks
)
def test_random_graphs(program, chunk):
    """All sizes are equal, so no shape gives the sample axis away. Steps share two sets of layers."""

    def body(m, x):
        x, n = m.first(x), 0
        for step, order, layers in program:
            x, n = x.permute(order), order.index(n)
            x = STEPS[step](m.layers[layers], x, n, *(axis for axis in range(3) if axis != n))
        return x.movedim(n, 0)

    def layers():
        return Net(
            None, linear=nn.Linear(3, 3), norm=nn.LayerNorm(3), conv=nn.Conv1d(3, 3, 3, padding=1), scale=parameter(3)
        )

    def make():
        trunk = Net(body, first=nn.Linear(3, 3), layers=nn.ModuleList([layers(), layers()]))
        return projected(trunk, torch.randn(3, 3, 3))

    check(make, chunk, "expand")
