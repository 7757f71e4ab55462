"""One batch, and how the model and the loss are called on it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from curvext._engine.base.torch.modules import buffer_table
from curvext._engine.base.torch.tensors import tree_leaves, tree_map, tree_map_only


@dataclass(frozen=True)
class Batch:
    """Inputs and targets: tensors, or containers of them."""

    inputs: Any
    targets: Any

    @classmethod
    @torch.enable_grad()
    def load(cls, item: Any, device: torch.device) -> "Batch":
        """Check an item of the user's `data`, and move it to the device."""
        item = (item, None) if isinstance(item, Mapping) else item
        if not isinstance(item, tuple | list) or len(item) != 2:
            found = type(item).__name__ + (f" of length {len(item)}" if isinstance(item, tuple | list) else "")
            raise TypeError(
                f"Each item of `data` must be a pair (inputs, targets) or a mapping, got a {found}. Pass one batch as"
                " `[(x, y)]`, several inputs as a tuple or dict, and `None` where there are no targets."
            )

        moved: dict[int, Any] = {}

        def move(leaf: Any) -> Any:
            if id(leaf) not in moved:  # A loss may differentiate by targets that are also the inputs.
                moved[id(leaf)] = leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf
                if isinstance(leaf, Tensor) and leaf.is_inference():  # Autograd would not save it.
                    moved[id(leaf)] = moved[id(leaf)].clone()
            return moved[id(leaf)]

        # A tokenizer returns a mapping that is no dict, and a packed sequence keeps a part on the CPU.
        parts = [dict(part) if isinstance(part, Mapping) else part for part in item]
        return cls(*tree_map(move, parts, is_leaf=lambda node: isinstance(node, PackedSequence)))

    @property
    def samples(self) -> int | None:
        """The length of the first tensor among the targets, or else among the inputs.

        Token ids come first there, since the patches of images have no batch axis.
        """
        tokens = self.inputs.get("input_ids") if isinstance(self.inputs, dict) else None
        leaves = tree_leaves([self.targets, tokens, self.inputs])
        return next((len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim), None)

    @torch.enable_grad()
    def select(self, rows: slice = slice(None), copies: int = 1) -> "Batch":
        """These samples, taken along the first of each tensor's two leading axes that has the batch's length."""
        samples = self.samples
        index = torch.arange(samples or 0, device="cpu")[rows].repeat(copies)

        @cache
        def take(tensor: Tensor) -> Tensor:
            if samples not in tensor.shape[:2]:
                return tensor
            return tensor.index_select(tensor.shape.index(samples), index.to(tensor.device))

        return Batch(*tree_map_only(Tensor, take, [self.inputs, self.targets]))

    def output(self, model: nn.Module) -> Any:
        if isinstance(self.inputs, dict):
            return model(**self.inputs)
        if isinstance(self.inputs, tuple | list) and not isinstance(self.inputs, PackedSequence):
            return model(*self.inputs)
        return model(self.inputs)

    @torch.enable_grad()
    def loss(self, model: nn.Module, loss_fn: Callable[[Any, Any], Tensor]) -> Tensor:
        """The scalar loss, with its graph."""
        return self.score(self.output(model), loss_fn)

    def score(self, output: Any, loss_fn: Callable[[Any, Any], Tensor]) -> Tensor:
        loss = loss_fn(output, self.targets)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"`loss_fn` must return a scalar tensor, got {found}. Reduce it by a mean or a sum.")
        return loss


@contextmanager
def scratch_buffers(model: nn.Module) -> Iterator[None]:
    """Let the model work on copies of its buffers. Writing old values back would invalidate graphs that saved them."""
    originals = [(table, dict(table)) for table in map(buffer_table, model.modules()) if table]
    try:
        for table, buffers in originals:
            table.update({name: buffer.clone() for name, buffer in buffers.items() if buffer is not None})
        yield
    finally:
        for table, buffers in originals:
            table.update(buffers)


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Switch off dropout and batch statistics, and give each module its own mode back."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
