"""What a forward pass leaves on the graph. The notes live in the nodes' metadata, so they die with it."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count
from typing import NamedTuple

from torch import Stream, Tensor, nn

from curvext._engine.base.torch.nodes import Node
from curvext._engine.samples.record.masks import Mask, parameter_names
from curvext._engine.samples.tape import Input, Trace

NOTES = "curvext"
_HAS_DATA = "curvext has data"


@dataclass(eq=False)
class Call:
    """One call of an extended module that no other encloses, or one `samples` block.

    It refers to modules weakly: one that keeps an activation would else close a cycle that Python cannot see.

    Attributes:
        number: It grows from call to call.
        n: None if the input has no such axis.
        counts_rows: Whether the samples are the rows of a tensor, so that other inputs of length N may hold them.
        source: The sequence number of the node that made the first input, if any did. That node may get a note too.
        container: "list" or "tuple", if the first input is one of several like tensors in such a thing.
        matrices: The arguments that could be `[N, T]` masks or positions, by position or name, for each root.
        masks: The padding masks that any module was told.
        spans: The sequence numbers of the nodes that each module made, innermost module first.
        off_graph: The functions that made a tensor from data that has no graph, took data off it or added a hook.
        in_functions: Those that ran inside autograd functions.
        streams: Those on which its outputs were computed.
    """

    number: int = field(default_factory=count().__next__)
    batch_dim: int = 0
    n: int | None = None
    is_stated: bool = False
    counts_rows: bool = True
    inputs: list[Input] = field(default_factory=list)
    roots: list[weakref.ref[nn.Module]] = field(default_factory=list)
    source: int | None = None
    container: str = ""
    matrices: list[dict[int | str, Tensor]] = field(default_factory=list)
    masks: list[Mask] = field(default_factory=list)
    spans: list[tuple[int, int, weakref.ref[nn.Module]]] = field(default_factory=list)
    off_graph: list[Callable] = field(default_factory=list)
    in_functions: set[Callable] = field(default_factory=set)
    streams: list[Stream] = field(default_factory=list)

    def arguments_named(self, name: str) -> Iterator[Tensor]:
        """Yield the matrices that the roots were given for a parameter of their `forward`."""
        for root, given in zip(self.roots, self.matrices):
            if name in given:
                yield given[name]
            elif any(type(key) is int and key for key in given) and (module := root()) is not None:
                names = parameter_names(type(module).forward)
                yield from (given[place] for place, each in enumerate(names) if each == name and place in given)


class Role(Enum):
    """How a node stands to the data that it reads."""

    BEFORE = auto()  # Only an input that requires a gradient has led to it.
    RESULT = auto()  # It made the result of a call in which data met a parameter or an activation.
    INSIDE = auto()  # It was made on the way to such a result.


class Entry(NamedTuple):
    """A node that reads something which the model's input led to."""

    call: Call
    output: int
    trace: Trace
    role: Role


class Returned(NamedTuple):
    """A node whose output the model returned."""

    call: Call
    output: int


class Scored(NamedTuple):
    """The node returned by an extended loss, and the nodes of its arguments."""

    arguments: list[Node]


Note = Entry | Returned | Scored


def note(node: Node, content: Note) -> None:
    node.metadata.setdefault(NOTES, []).append(content)


def has_data_below(start: Node) -> bool:
    """Tell an activation from a computed weight. Answers are kept, so all calls together walk a graph once."""
    path = [(start, iter(start.next_functions))]
    while path:
        node, links = path[-1]
        if NOTES in node.metadata or node.metadata.get(_HAS_DATA):
            for visited, _ in path:
                visited.metadata[_HAS_DATA] = True
            return True
        unseen = (s for s, _ in links if s is not None and s.next_functions and s.metadata.get(_HAS_DATA) is not False)
        if (source := next(unseen, None)) is None:
            path.pop()[0].metadata[_HAS_DATA] = False
        else:
            path.append((source, iter(source.next_functions)))
    return False
