"""The two sides of each weight's outer products, read off plain autograd's graph. Nothing here uses curvext.

A weight has a pair of Kronecker factors if only matrix products, only convolutions or only lookups read it, whole and
all the same way round. Its gradient is then Σ s aᵀ over rows, with inputs a and cotangents s. Both are laid out as
`[rows, pixels, groups, width]`. All pixels of a row serve the same samples.
"""

from collections import defaultdict
from functools import cached_property

import torch
import torch.nn.functional as F
from torch.autograd.graph import GradientEdge, get_gradient_edge

TRANSPOSES = {"T", "Transpose"}
VIEWS = TRANSPOSES | {"Permute", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Expand", "Clone"}
OPERANDS = {
    "Mm": {0: "self", 1: "mat2"},
    "Bmm": {0: "self", 1: "mat2"},
    "Addmm": {1: "mat1", 2: "mat2"},
    "Baddbmm": {1: "batch1", 2: "batch2"},
}


def kind_of(node):
    return node.name().partition("Backward")[0] if node.name().count("Backward") == 1 else node.name()


def saved(node, name):
    value = getattr(node, f"_saved_{name}")
    return value.detach() if torch.is_tensor(value) else value


def shape_of(node, output=0):
    return torch.Size(node._input_metadata[output].shape)


class Use:
    """An operation that reads a weight. A subclass gives `inputs`, `cotangents` and `inputs_first`."""

    def __init__(self, node):
        self.node, self.output, self.shape = node, GradientEdge(node, 0), shape_of(node)

    def by_row(self, J):
        """Turn `[F, *output]` into `[F, rows, entries]`."""
        raise NotImplementedError


class Product(Use):
    def __init__(self, node, slot, transposed):
        super().__init__(node)
        names = OPERANDS[kind_of(node)]
        self.on_the_right = slot == max(names)
        self.inputs_first, self.scale = self.on_the_right != transposed, getattr(node, "_saved_alpha", 1)
        other = saved(node, names[min(names) if self.on_the_right else max(names)]).double()
        self.inputs = (other if self.on_the_right else other.mT).flatten(0, -2)[:, None, None]

    def by_row(self, J):
        return (J if self.on_the_right else J.mT).flatten(1, -2)

    def cotangents(self, J):
        return self.scale * self.by_row(J)[:, :, None, None]


class Lookup(Use):
    inputs_first = True

    def __init__(self, node, ids, height, padding=None):
        super().__init__(node)
        ids = ids.long().flatten() % height
        self.reads = torch.ones_like(ids) if padding is None else ids != padding  # A padding token reads no row.
        self.inputs = (F.one_hot(ids, height) * self.reads[:, None]).double()[:, None, None]

    def by_row(self, J):
        return J.reshape(len(J), len(self.reads), -1)

    def cotangents(self, J):
        return (self.by_row(J) * self.reads[:, None])[:, :, None, None]


class Convolution(Use):
    """A plain one pairs each output pixel with a patch of the input, and a transposed one the other way round."""

    def __init__(self, node, kernel):
        super().__init__(node)
        self.kernel, self.inputs_first, images = kernel, saved(node, "transposed"), saved(node, "input").double()
        self.size = images.shape[2:] if self.inputs_first else self.shape[2:]
        self.inputs = pixels(images) if self.inputs_first else self._patches(images)

    def _patches(self, images):
        """Convolve with the kernel whose output channels are the entries of each group's patch."""
        *options, groups = (saved(self.node, name) for name in ("stride", "padding", "dilation", "groups"))
        reader = torch.eye(self.kernel[1:].numel(), dtype=torch.float64).repeat(groups, 1).view(-1, *self.kernel[1:])
        patches = getattr(F, f"conv{len(self.size)}d")(images, reader, None, *options, groups)
        return pixels(patches[..., *map(slice, self.size)], groups)

    def by_row(self, J):
        return J.flatten(2)

    def cotangents(self, J):
        return (self._patches if self.inputs_first else pixels)(J.flatten(0, 1)).unflatten(0, J.shape[:2])


def pixels(maps, groups=1):
    """Turn `[rows, C, *size]` into `[rows, pixels, groups, C / groups]`."""
    return maps.flatten(2).mT.unflatten(2, (groups, -1))


def readers_in(root):
    """Return, for each node of a graph, the nodes that read its output, and in which slot."""
    readers, stack = defaultdict(list), [root]
    while stack:
        node = stack.pop()
        for slot, (source, _) in enumerate(node.next_functions):
            if source is not None:
                stack += [] if source in readers else [source]
                readers[source].append((node, slot))
    return readers


def reads(readers, node, transposed=False):
    """Yield what reads a node through views, and whether an odd number of those are transposes."""
    for reader, slot in readers.get(node, ()):
        if kind_of(reader) in VIEWS and shape_of(reader).numel() == shape_of(node).numel():
            yield from reads(readers, reader, transposed != (kind_of(reader) in TRANSPOSES))
        else:
            yield reader, slot, transposed


def use_of(weight, node, slot, transposed):
    """Return the use, or None if its gradient is no sum of outer products in the weight's own order."""
    kind, operand = kind_of(node), GradientEdge(*node.next_functions[slot])
    shape = shape_of(operand.node, operand.output_nr)
    numbers = torch.arange(weight.numel()).to(weight).view(shape)
    order = torch.autograd.grad([operand], [weight], [numbers], retain_graph=True)[0].flatten()
    as_stored = torch.equal(order, numbers.flatten())
    if slot in OPERANDS.get(kind, ()) and shape[:-2].numel() == 1:
        if 1 in shape[-2:]:  # The order of the entries tells nothing.
            return Product(node, slot, transposed if shape.numel() == 1 else shape[-2] != len(weight))
        return Product(node, slot, not as_stored) if as_stored or torch.equal(order, numbers.mT.flatten()) else None
    if as_stored and (kind, slot) == ("Convolution", 1):
        return Convolution(node, shape)
    if as_stored and kind == "Embedding":
        return Lookup(node, saved(node, "indices"), shape[0], float(saved(node, "padding_idx")))
    if as_stored and (kind, slot) == ("Index", 0) and len(ids := node._saved_indices) == 1:
        return None if ids[0].dtype == torch.bool else Lookup(node, ids[0], shape[0])
    return None


def paired_uses(root, parameters):
    """Return the uses of each parameter that has a pair of factors. One that is not reached has no uses."""
    readers, paired = readers_in(root), {}
    for name, p in parameters.items():
        if p.ndim > 1:
            uses = [use_of(p, *read) for read in reads(readers, get_gradient_edge(p).node)]
            if all(uses) and len({(type(use), use.inputs_first, use.inputs.shape[2:]) for use in uses}) <= 1:
                paired[name] = uses
    return paired


def members(seen):
    """Tell which samples each row of one operation serves, `[N, rows]`, from those whose predictions depend on it.

    A row that no prediction depends on takes its place in the one regular layout that fits the others. Without such
    a layout, it is left to nobody.
    """
    n, rows = seen.shape
    if (seen.sum(0) > 1).any():
        return torch.ones_like(seen)
    runs = [run for run in range(1, rows // n + 1) if rows % (n * run) == 0]
    layouts = [torch.arange(rows) // run % n == torch.arange(n)[:, None] for run in runs]
    fitting = [layout for layout in layouts if (seen <= layout).all()]
    return torch.stack(fitting).all(0) if fitting else seen


class Sides:
    """The rows of one weight, from its uses and the Jacobians `[F, *output]` of the predictions by their outputs."""

    def __init__(self, uses, jacobians, owns, mask=None):
        self.uses, self.jacobians, self.owns, self.mask = uses, jacobians, owns, mask
        self.inputs_first, self.is_table = uses[0].inputs_first, isinstance(uses[0], Lookup)
        self.a = torch.cat([use.inputs.flatten(0, 1) for use in uses])
        self.s = self._cotangents(jacobians)

    def _cotangents(self, jacobians):
        return torch.cat([use.cotangents(J).flatten(1, 2) for use, J in zip(self.uses, jacobians, strict=True)], 1)

    @cached_property
    def members(self):
        """`[N, positions]`, one where a position serves a sample. One that all share counts once for each."""
        seen = [self.owns @ use.by_row(J).abs().sum(2) > 0 for use, J in zip(self.uses, self.jacobians)]
        parts = [members(part).repeat_interleave(use.inputs.shape[1], 1) for use, part in zip(self.uses, seen)]
        return torch.cat(parts, 1).double()

    @cached_property
    def kept(self):
        """`[N, positions]`, zero where the mask marks padding: in a row for each token, or for each place of all."""
        is_shared, mask = self.members.all(), self.mask
        if mask is None or self.members.shape[1] != (mask.shape[1] if is_shared else mask.numel()):
            return torch.ones_like(self.members)
        return (mask if is_shared else mask.flatten()).to(self.members).expand_as(self.members)

    def jacobian(self):
        """Add up the outer products, `[F, entries]`."""
        a = self.a.expand(len(self.s), -1, -1, -1)
        left, right = (a, self.s) if self.inputs_first else (self.s, a)
        return torch.einsum("frgi,frgj->fgij", left.flatten(2).unflatten(2, (right.shape[2], -1)), right).flatten(1)

    def factors(self, middle, approx, jacobians=None, with_bias=False):
        """Return the pair for the curvature `middle` of the predictions, or of what else has the given Jacobians."""
        s = self.s if jacobians is None else self._cotangents(jacobians)
        s = s if approx == "expand" else s.sum(1, keepdim=True)  # `middle` keeps the samples apart.
        B = torch.einsum("frgi,frgj->ij", s, torch.tensordot(middle, s, 1)) / s.shape[2]
        if approx == "reduce":
            assert self.members.any(0).all(), "Too few rows reach the predictions to tell their samples. Let more do."
            served = (self.members * self.kept)[self.members.any(1)]
            a, copies = torch.tensordot(served / served.sum(1, keepdim=True), self.a, 1), torch.ones(len(served))
        else:
            a, copies = self.a, (self.members * self.kept).sum(0).clamp(min=1) * self.kept.amax(0)
        a = F.pad(a, (0, int(with_bias)), value=1)
        divisor = len(self.owns) if approx == "backpack" else copies.sum().clamp(min=1)
        A = (copies[:, None, None] * a).flatten(0, 1).T @ a.flatten(0, 1) / a.shape[1] / divisor
        A = A.diagonal() if self.is_table else A
        return [A, B] if self.inputs_first else [B, A]
