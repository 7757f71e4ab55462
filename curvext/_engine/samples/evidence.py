"""What the forward pass knows of the samples, placed on the operations of a graph."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from curvext._engine.graph.ops import Edge, Op, below
from curvext._engine.samples.owners import Owners, plausible, shifted
from curvext._engine.samples.tape import InputLayout


class Assumption(NamedTuple):
    """Something that was assumed. `{where}` in the text stands for the module that ran `op`."""

    text: str
    op: Op | None = None
    is_about_order: bool = False  # Whether another layout might do better.


@dataclass
class Evidence:
    """All that a layout may rest on.

    Attributes:
        offsets: For each batch size among the calls, the number of its first sample.
        batch_dim: The sample axis of the model's input.
        is_stated: Whether the user said what the samples are.
        origins: The batch size at operations where data enters or leaves a model.
        anchors: The layouts that were followed from an input to the graph.
        anchored: The operations that have an anchor or depend on one.
        samples_below: The samples that an operation depends on through the input that defines them.
        unexplained: Operations where data enters, or may, in a layout that is not known.
        assumptions: What is assumed of the input itself.
        leading: The places of the calls that count the samples.
        entries: For the place of each note that was read: its operation, and the gist of what it said.
    """

    offsets: dict[int, int]
    batch_dim: int
    is_stated: bool
    origins: dict[Op, int] = field(default_factory=dict)
    anchors: dict[Edge, InputLayout] = field(default_factory=dict)
    anchored: set[Op] = field(default_factory=set)
    samples_below: dict[Op, frozenset[int]] = field(default_factory=dict)
    unexplained: set[Op] = field(default_factory=set)
    assumptions: list[Assumption] = field(default_factory=list)
    leading: list[int] = field(default_factory=list)
    entries: dict[int, tuple[Op, Hashable]] = field(default_factory=dict)

    @property
    def n(self) -> int:
        return sum(self.offsets)

    def plausible(self, edge: Edge) -> list[Owners]:
        """Return the regular layouts that fit a tensor, the customary one first."""
        sizes = set(self.offsets)
        if len(sizes) > 1:
            sizes = {self.origins[op] for op in below([edge.op]) if op in self.origins}
        if len(sizes) != 1 or 0 in sizes:
            return []
        (n,) = sizes
        return [shifted(owners, self.offsets[n]) for owners in plausible(edge.shape, n, self.batch_dim)]
