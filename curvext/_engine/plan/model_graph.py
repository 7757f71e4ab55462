"""The graph below a loss, with the models that took part and the notes that they left."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from curvext._engine.base.errors import UnsupportedError
from curvext._engine.base.parameter_set import ParameterSet
from curvext._engine.base.placement import ShardedPlacement, placement_of
from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.checkpoints import KeepRecomputed
from curvext._engine.base.torch.modules import modules_of, parameters_in
from curvext._engine.base.torch.nodes import Leaf, sequence_number
from curvext._engine.graph.graph import Description, Graph
from curvext._engine.graph.ops import LiveOp, Op, below
from curvext._engine.graph.second_order import NoSecondDerivative
from curvext._engine.samples.record.marks import whole_model
from curvext._engine.samples.record.notes import NOTES, Call, Entry, Note, Returned, Scored

_INPUT_SLOT = {kinds.MM: 0, kinds.ADDMM: 1, kinds.CONVOLUTION: 0, kinds.LINEAR: 0, kinds.HEAD: 0}


class Marks(NamedTuple):
    """What the notes say of the operations.

    Attributes:
        leaves: The index of the parameter at each leaf.
        outputs: The operations that hold a model's per-sample outputs.
        scored: For the output of an extended loss, its arguments.
        on_constants: Layers whose input has no graph and left no note.
        unnoted: Those among them that may read data, which would have come through code that torch does not see.
    """

    leaves: dict[Op, int]
    outputs: set[Op]
    scored: dict[Op, list[Op]]
    on_constants: list[Op]
    unnoted: set[Op]


class ModelGraph(Graph):
    """The graph of one backward pass.

    Attributes:
        notes: Each with the number of its node.
        parameters: The models' trainable parameters that this pass is for. A `ParameterSet` holds indices into it.
    """

    def __init__(self, roots: Sequence[Tensor | GradientEdge], wanted: Collection[Tensor] | None = None) -> None:
        super().__init__(roots)
        self.notes: list[tuple[int, Note]] = []
        self._variables: dict[int, Tensor] = {}
        for number, node in enumerate(self.nodes):
            if node.__class__ is Leaf:
                self._variables[number] = node.variable
            elif NOTES in node.metadata:
                self.notes += [(number, content) for content in node.metadata[NOTES]]
        calls = {content.call: None for _, content in self.notes if not isinstance(content, Scored)}
        self.calls: list[Call] = sorted(calls, key=attrgetter("number"))
        self.models = list({self._model_of(root()): None for call in self.calls for root in call.roots})
        self.placement = placement_of(self.models, modules := modules_of(self.models))
        self._sharded = self.placement.sharded
        self.all_parameters: list = parameters_in(modules)
        if self._sharded:
            self.all_parameters = list({id(p): p for p in map(self.stored, self.all_parameters)}.values())
        chosen = None if wanted is None else {id(self.stored(tensor)) for tensor in wanted}
        self.parameters = [p for p in self.all_parameters if p.requires_grad and (chosen is None or id(p) in chosen)]
        position = {id(p): i for i, p in enumerate(self.parameters)}
        position |= {whole: position[id(own)] for whole, own in self._sharded.items() if id(own) in position}
        self._indices = {number: position.get(id(variable)) for number, variable in self._variables.items()}

    @property
    def variables(self) -> list[Tensor]:
        """Every tensor that a backward pass would give a `.grad`."""
        return list(self._variables.values())

    @property
    def nbytes(self) -> int:
        """About what its description takes."""
        return 2500 * len(self.nodes)

    def stored(self, parameter: Tensor) -> Tensor:
        """Return the parameter that takes the results. While it is gathered, a sharded one is replaced by another."""
        return self._sharded.get(id(parameter), parameter)

    def sweeping(self, backward_follows: bool = False) -> AbstractContextManager:
        """Return the context in which nodes can be read and called."""
        # Autograd goes back to the forward pass's stream. A sweep stays on the current one, so that must wait.
        for stream in (stream for call in self.calls for stream in call.streams):
            if stream != (current := torch.accelerator.current_stream(stream.device)):
                current.wait_stream(stream)
        return self.placement.sweeping(backward_follows)

    def _enliven(self, op: Op) -> LiveOp:
        live = super()._enliven(op)
        if isinstance(self.placement, ShardedPlacement) and not op.ignores_values:
            number = sequence_number(live.node)
            around = [unit for start, end, unit in self._unit_spans if start <= number < end]
            vars(live)["gather"] = partial(self.placement.hold, around)
        return live

    @cached_property
    def _unit_spans(self) -> list[tuple[int, int, int]]:
        units = self.placement.unit_of if isinstance(self.placement, ShardedPlacement) else {}
        spans = ((start, end, module()) for call in self.calls for start, end, module in call.spans)
        return [(start, end, units[module]) for start, end, module in spans if module in units]

    def _model_of(self, root: nn.Module | None) -> nn.Module:
        if root is not None:
            return whole_model(root)
        # The model was a temporary, but the user may hold its layers.
        return nn.ParameterList(leaf for leaf in self._variables.values() if isinstance(leaf, nn.Parameter))

    def signature(self) -> tuple[Hashable, list]:
        """Return all that a plan depends on, apart from what it checks again: the structure, and the sizes."""
        places = {call: place for place, call in enumerate(self.calls)}

        def outline(content: Note) -> tuple:
            if isinstance(content, Scored):
                return tuple(map(self.numbers.get, content.arguments))
            entered = (content.role, content.trace.confidence) if isinstance(content, Entry) else None
            return "call", places[content.call], content.output, entered

        calls = [
            (call.batch_dim, call.is_stated, call.container, self.source_of(call), self.is_whole(call))
            for call in self.calls
        ]
        shapes = tuple(trace.shape for call in self.calls if call.n == 1 for trace in call.inputs)
        notes = [(number, outline(content)) for number, content in self.notes]
        parts = self.structure, self.starts, notes, calls, self._indices.values(), [len(self.parameters)]
        return tuple(map(tuple, parts)), [*self.sizes, *(call.n for call in self.calls), (shapes,)]

    def source_of(self, call: Call) -> int | None:
        """Return the number of the node that made a call's first input, if it is in the graph."""
        return None if call.source is None else self._by_sequence.get(call.source)

    @cached_property
    def _by_sequence(self) -> dict[int, int]:
        return {sequence_number(node): number for number, node in enumerate(self.nodes)}

    def is_whole(self, call: Call) -> bool:
        """Tell whether what was called is a model, not a part of one. The items of a mere container count as models."""
        roots = [root for reference in call.roots if (root := reference()) is not None]
        return all(
            (whole := whole_model(root)) is root or type(whole) in (nn.ModuleList, nn.ModuleDict) for root in roots
        )

    def noted(self, kind: type) -> Iterator[tuple[int, Op]]:
        """Yield the place among the notes, and the operation, for each note of a kind."""
        by_number = self.description.by_number
        return ((i, by_number[number]) for i, (number, content) in enumerate(self.notes) if isinstance(content, kind))

    def _describe(self) -> Description:
        description = super()._describe()
        self._marks = self._annotate(description)
        return description

    @property
    def marks(self) -> Marks:
        self.description  # noqa: B018
        return self._marks

    def adopt(self, description: Description, marks: Marks) -> None:
        """Take over the operations of a graph with the same signature."""
        self.description, self._marks = description, marks

    def forget(self, keeps_description: bool = False) -> None:
        """Drop what it knows of its operations, since they are about to change or are not its own."""
        self._live.clear()
        for name in () if keeps_description else ("description", "indispensable"):
            vars(self).pop(name, None)

    def may_read_samples(self, layer: Op) -> bool:
        return any(call.n and layer.shape[0] % call.n == 0 for call in self.calls)

    def _annotate(self, description: Description) -> Marks:
        by_number, marks = description.by_number, Marks({}, set(), {}, [], set())
        returned, with_entries = {}, set()
        for number, content in self.notes:
            op = by_number[number]
            if isinstance(content, Scored):
                marks.scored[op] = [by_number[self.numbers[node]] for node in content.arguments if node in self.numbers]
            elif isinstance(content, Entry):
                op.has_data = True
                with_entries.add(content.call)
            elif op.shapes[content.output]:
                returned[op] = content
        in_models = below(by_number[number] for number, content in self.notes if isinstance(content, Returned))
        for op in reversed(description.ops):
            op.reach = ParameterSet.union(source.reach for source in op.sources)
            op.live_slots = [slot for slot, edge in enumerate(op.inputs) if edge and edge.op.reach]
            if (index := self._indices.get(op.number)) is not None:
                marks.leaves[op], op.reach = index, ParameterSet.of(index)
            op.has_data = op.has_data or any(source.has_data for source in op.sources)
            if not op.has_data and op in in_models and _reads_constant(op):
                marks.on_constants.append(op)
                if self.may_read_samples(op):
                    op.has_data = True
                    marks.unnoted.add(op)
            if output := returned.get(op):
                call, shape = output.call, op.shapes[output.output]
                looks_batched = len(shape) > max(call.batch_dim, 1) and shape[call.batch_dim] == call.n
                if op.has_data or looks_batched or call not in with_entries:
                    op.has_data = True
                    marks.outputs.add(op)
        return marks

    @cached_property
    def indispensable(self) -> list[GradientEdge]:
        """The gradients to ask for in any pass: group norm crashes on channels-last input if its own is left out."""
        norms = (op for op in self.ops if op.kind == kinds.GROUP_NORM and op.inputs[0])
        with KeepRecomputed():
            return [self.for_autograd(op.input(0)) for op in norms if not self[op].saved("input").is_contiguous()]

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Name the module in refusals that come from where modules are not known."""
        try:
            yield
        except NoSecondDerivative as refusal:
            if not refusal.culprits:
                raise
            raise UnsupportedError(f"In {self.locate(refusal.culprits[0])}: {refusal}") from None

    @cached_property
    def names(self) -> list[str]:
        several = sum(next(model.parameters(), None) is not None for model in self.models) > 1
        found = {
            id(self.stored(parameter)): f"{type(model).__name__}[{place}].{name}" if several else name
            for place, model in enumerate(self.models)
            for name, parameter in model.named_parameters()
        }
        return [found[id(p)] for p in self.parameters]

    def names_in(self, parameters: ParameterSet) -> list[str]:
        return [self.names[index] for index in parameters]

    def locate(self, op: Op) -> str:
        """Name the module that ran an operation."""
        number = sequence_number(self.nodes[op.number])
        for module in (module() for call in self.calls for start, end, module in call.spans if start <= number < end):
            if module is None:
                return "the model"
            names = (name for model in self.models for name, part in model.named_modules() if part is module)
            name = next(names, "")
            return f"module '{name}' ({type(module).__name__})" if name else f"the model ({type(module).__name__})"
        return "the loss"


def _reads_constant(op: Op) -> bool:
    return op.kind in _INPUT_SLOT and not ((edge := op.inputs[_INPUT_SLOT[op.kind]]) and edge.op.reach)
