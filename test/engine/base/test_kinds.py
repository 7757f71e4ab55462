"""The tables of autograd nodes name nodes that exist, and what they assert of them is true."""

import pytest
import torch
import torch.nn.functional as F

from curvext._engine.base.torch import kinds
from curvext._engine.graph.graph import Graph
from curvext._engine.graph.guards import GuardRecorder
from curvext._engine.samples.flow import alignment
from curvext._engine.samples.owners import along, moved
from curvext._engine.samples.probe import probe

SHAPE = (3, 3, 3, 4)
IDS = torch.tensor([2, 0, 0])
UNARY = """
    abs acos asin atan celu cos cosh elu erf exp expm1 gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log
    log1p logsigmoid mish neg reciprocal relu rsqrt sigmoid silu sin sinh softplus softshrink sqrt tan tanh
"""
BINARY = "add atan2 div logaddexp maximum minimum mul pow rsub sub xlogy"
ALONG_DIM = "amax amin cumsum log_softmax logsumexp max mean min softmax sort stack std sum unbind var"
EXAMPLES = {
    **{name: lambda x, _, name=name: (getattr(F, name, None) or getattr(torch, name))(x) for name in UNARY.split()},
    **{name: lambda x, y, name=name: getattr(torch, name)(x, y[0, :, :1]) for name in BINARY.split()},
    **{
        f"{name}_{dim}": lambda x, y, name=name, dim=dim: getattr(torch, name)(
            [x, y] if name == "stack" else x, dim=dim
        )
        for name in ALONG_DIM.split()
        for dim in (1, -1)
    },
    "addcdiv": lambda x, y: torch.addcdiv(x, y, x),
    "addcmul": lambda x, y: torch.addcmul(x, y, y),
    "lerp": lambda x, y: torch.lerp(x, y, 0.3),
    "clamp": lambda x, _: x.clamp(0.3, 0.6),
    "threshold": lambda x, _: F.threshold(x, 0.5, 2),
    "where": lambda x, y: torch.where(x > y, x, y),
    "masked_fill": lambda x, y: x.masked_fill(y > 0.5, 1),
    "permute": lambda x, _: x.permute(1, 2, 0, 3),
    "transpose": lambda x, _: x.transpose(0, -2),
    "expand": lambda x, _: x[:, :1].expand(2, *SHAPE),
    "select": lambda x, _: x[:, 1],
    "slice": lambda x, _: x[:, 1:],
    "cat": lambda x, y: torch.cat([x, y], -2),
    "topk": lambda x, _: x.topk(2),
    "glu": lambda x, _: F.glu(x),
    "index": lambda x, _: x[:, IDS],
    "index_select": lambda x, _: x.index_select(1, IDS),
    "index_add": lambda x, y: x.index_add(1, IDS, y),
    "gather": lambda x, _: x.gather(1, IDS.view(3, 1).expand(SHAPE)),
    "mm": lambda x, y: x[0, 0] @ y[0, 0].T,
    "bmm": lambda x, y: x[0] @ y[0].mT,
    "mv": lambda x, y: x[0, 0] @ y[0, 0, 0],
    "max_pool": lambda x, _: F.max_pool2d(x, 2),
    "avg_pool": lambda x, _: F.avg_pool2d(x, 2),
    "adaptive_pool": lambda x, _: F.adaptive_avg_pool2d(x, 2),
    "reflect": lambda x, _: F.pad(x, (1, 1, 1, 1), "reflect"),
    "convolution": lambda x, y: F.conv2d(x, y, padding=1),
    "layer_norm": lambda x, _: F.layer_norm(x, (4,)),
    "group_norm": lambda x, _: F.group_norm(x, 1),
    "batch_norm": lambda x, _: F.batch_norm(x, None, None, training=True),
    "attention": lambda x, y: F.scaled_dot_product_attention(x, y, y),
}


def example(name):
    """Return the example's inputs, its first output, and its graph."""
    generator = torch.Generator(torch.get_default_device()).manual_seed(0)
    inputs = [(0.1 + 0.8 * torch.rand(SHAPE, dtype=torch.float64, generator=generator)).requires_grad_() for _ in "xy"]
    output = EXAMPLES[name](*inputs)
    output = output[0] if isinstance(output, tuple) else output
    return inputs, output, Graph([output])


def examples_of(table):
    return [name for name in EXAMPLES if example(name)[2].roots[0].op.kind in table]


def test_every_node_exists_in_torch():
    written_in_python = kinds.PASS_THROUGH | set(kinds.OPAQUE) | {*kinds.OURS}
    values = [value for name, value in vars(kinds).items() if name.isupper()]
    names = {name for value in values for name in ([value] if isinstance(value, str) else value)}
    assert [name for name in sorted(names - written_in_python) if not hasattr(torch._C._functions, name)] == []


@pytest.mark.parametrize("name", examples_of(kinds.POINTWISE))
def test_pointwise_operations_keep_each_element_in_its_place(name):
    (x, _), output, _ = example(name)
    for place in [(0, 0, 0, 0), (2, 1, 0, 3)]:
        (slope,) = torch.autograd.grad(output[place], x, retain_graph=True)
        assert slope.count_nonzero() == slope[place].count_nonzero()


@pytest.mark.parametrize("name", examples_of(kinds.AFFINE | kinds.PIECEWISE_AFFINE))
def test_affine_operations_have_no_curvature(name):
    inputs, output, _ = example(name)
    slopes = torch.autograd.grad(output.sum(), inputs, create_graph=True, materialize_grads=True)
    size = sum(slope.square().sum() for slope in slopes) + 0 * output.sum()  # The slopes may be constants.
    assert not any(bend.any() for bend in torch.autograd.grad(size, inputs, materialize_grads=True))


@pytest.mark.parametrize("name", EXAMPLES)
def test_alignments_agree_with_experiment(name):
    """Wherever a gradient arrives, it comes from the sample that the alignment names."""
    *_, graph = example(name)
    op = graph.roots[0].op
    for slot in (slot for slot, edge in enumerate(op.inputs) if edge):
        sources, shape = alignment(op, slot), op.input(slot).shape
        for axis in (axis for axis in sources or () if axis is not None and op.shape[axis] > 1):
            n = op.shape[axis]
            owners = along(len(op.shape), axis, n)
            (found,) = probe(GuardRecorder(graph), op, [owners, *[None] * (len(op.shapes) - 1)], [slot], n)
            seen, claimed = (layout.tensor(op.device).expand(shape) for layout in (found, moved(owners, sources)))
            assert ((seen == claimed) | (seen < 0)).all()
