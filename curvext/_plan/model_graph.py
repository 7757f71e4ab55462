"""The graph below a loss, with the notes of the forward pass read back onto it."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from curvext._errors import InputError, UnsupportedError
from curvext._record.marks import whole_model
from curvext._record.recorder import NOTES, Call, Entry, Returned, Scored
from curvext._samples.layout import Evidence
from curvext._samples.owners import Owners, shifted
from curvext._sweep.graph import Graph
from curvext._sweep.ops import Edge, Op
from curvext._sweep.parameter_set import ParameterSet
from curvext._sweep.second_order import NoSecondDerivative
from curvext._sweep.sweep import call_node
from curvext._torch import kinds
from curvext._torch.checkpoints import Reading
from curvext._torch.modules import is_sharded
from curvext._torch.nodes import sequence_number

_INPUT_SLOT = {kinds.MM: 0, kinds.ADDMM: 1, kinds.CONVOLUTION: 0}


class ModelGraph(Graph):
    """The graph of one backward pass, and the models that took part in it.

    Attributes:
        parameters: Their trainable parameters that this pass is for. A `ParameterSet` holds indices into it.
        leaves: The index of the parameter at each leaf.
        outputs: The operations that hold a model's per-sample outputs.
        scored: For the output of an extended loss, its arguments.
    """

    def __init__(self, roots: Sequence[Tensor | GradientEdge], wanted: Collection[Tensor] | None = None) -> None:
        super().__init__(roots)
        notes = [(op, content) for op in self.ops for content in self.nodes[op.number].metadata.get(NOTES, ())]
        self._entries = [(op, content) for op, content in notes if isinstance(content, Entry)]
        self._returned = [(op, content) for op, content in notes if isinstance(content, Returned)]
        self.scored = {
            op: [self.description.by_number[self.numbers[node]] for node in content.arguments if node in self.numbers]
            for op, content in notes
            if isinstance(content, Scored)
        }
        self.calls: list[Call] = list(dict.fromkeys(content.call for _, content in self._entries + self._returned))
        self.models = list(dict.fromkeys(map(self._model_of, self.calls)))
        self.all_parameters = list({id(p): p for model in self.models for p in model.parameters()}.values())
        chosen = None if wanted is None else {id(tensor) for tensor in wanted}
        self.parameters = [p for p in self.all_parameters if p.requires_grad and (chosen is None or id(p) in chosen)]
        self.leaves: dict[Op, int] = {}
        self.outputs: set[Op] = set()
        self._annotate()

    def _model_of(self, call: Call) -> nn.Module:
        if (root := call.root()) is not None:
            return whole_model(root)
        # The model was a temporary, but the user may hold its layers.
        leaves = (self[op].node.variable for op in self.ops if op.kind == kinds.LEAF)
        return nn.ParameterList(leaf for leaf in leaves if isinstance(leaf, nn.Parameter))

    def _annotate(self) -> None:
        position = {id(p): i for i, p in enumerate(self.parameters)}
        with_entries = {entry.call for _, entry in self._entries}
        for op, _ in self._entries:
            op.has_data = True
        returned = {op: content for op, content in self._returned if op.shapes[content.output]}
        for op in reversed(self.ops):
            op.reach = ParameterSet.union(source.reach for source in op.sources)
            op.live_slots = [slot for slot, edge in enumerate(op.inputs) if edge and edge.op.reach]
            if op.kind == kinds.LEAF and (index := position.get(id(self.nodes[op.number].variable))) is not None:
                self.leaves[op], op.reach = index, ParameterSet.of(index)
            op.has_data |= any(source.has_data for source in op.sources)
            op.has_data = op.has_data or self._is_first_layer(op)
            if content := returned.get(op):
                call, shape = content.call, op.shapes[content.output]
                looks_batched = len(shape) > max(call.batch_dim, 1) and shape[call.batch_dim] == call.n
                if op.has_data or looks_batched or call not in with_entries:
                    op.has_data = True
                    self.outputs.add(op)

    def _is_first_layer(self, op: Op) -> bool:
        """Tell whether a layer reads data that left no note: inside an attention call, say, or after a detach."""
        if op.kind not in _INPUT_SLOT or ((edge := op.inputs[_INPUT_SLOT[op.kind]]) and edge.op.reach):
            return False
        return any(
            call.n
            and call.spans
            and op.shape[0] % call.n == 0
            and sequence_number(self.nodes[op.number]) in call.spans[-1][0]
            for call in self.calls
        )

    @cached_property
    def evidence(self) -> Evidence:
        """The samples, and what the forward pass knows of their layout."""
        noted = {op for op, _ in self._entries}
        downstream: set[Op] = set()  # Of another entry. There the graph knows better than the notes.
        for op in reversed(self.ops):
            if any(source in noted or source in downstream for source in op.sources):
                downstream.add(op)
        firsts = [(op, entry) for op, entry in self._entries if op not in downstream]
        # A module that is fed another's output takes over its samples.
        fed = {entry.call for _, entry in self._entries} - {entry.call for _, entry in firsts}
        leading = [call for call in self.calls if call not in fed]
        sizes = sorted({self._size(call) for call in leading})
        offsets = {n: sum(sizes[:i]) for i, n in enumerate(sizes)}
        anchors: dict[Edge, Owners] = {}
        for op, entry in firsts:
            if entry.trace.fed_as_features():
                raise InputError(
                    f"{self.locate(op)} takes the sample axis for its features, so the input seems to have no batch "
                    "axis. Add one with unsqueeze(0), or pass the right batch_dim to extend()."
                )
            if owners := entry.trace.owners:
                anchors[Edge(op, entry.output)] = shifted(owners, offsets[self._size(entry.call)])
        origins = {op: self._size(content.call) for op, content in self._returned + firsts if content.call not in fed}
        return Evidence(offsets, leading[0].batch_dim, anchors, origins)

    @staticmethod
    def _size(call: Call) -> int:
        if call.n is None:
            raise InputError(
                f"The first tensor given to {type(call.root()).__name__} has no axis {call.batch_dim}, or there is "
                "none, so the input has no batch axis. Pass a batch first, or the right batch_dim to extend()."
            )
        return call.n

    def audit(self) -> None:
        """Refuse a graph that does not show all that happens to the parameters."""
        some_unreached = len(self.leaves) < len(self.parameters)
        for op in self.ops:
            if op.kind in kinds.OPAQUE and (op.reach or some_unreached or not self.calls):
                raise UnsupportedError(f"In {self.locate(op)}: {kinds.OPAQUE[op.kind]}")
        if not self.calls:
            raise UnsupportedError(
                "No extended module is in the graph of this backward pass. Call extend(model) before the forward "
                "pass, and run that outside disable(), torch.func and torch.compile."
            )
        if any(map(is_sharded, self.models)):
            raise UnsupportedError("FSDP shards the parameters of this model. Use DistributedDataParallel instead.")
        for i, parameter in enumerate(self.parameters):
            if parameter.is_complex() or type(parameter.data) is not Tensor:
                raise UnsupportedError(
                    f"{self.names[i]} is complex or of a special tensor type, for which the results are not defined. "
                    "Freeze it, or store it as a plain real tensor."
                )
        # A function that runs a backward pass of its own hides parameters. Probing exposes it, where there is any.
        unprobed = some_unreached or all(call.n == 1 for call in self.calls)
        for op in self.ops:
            if (
                op.in_python
                and op.kind not in kinds.PASS_THROUGH
                and self.parameters
                and (unprobed or (op.has_data and not op.reach))
            ):
                with torch.no_grad(), Reading():
                    call_node(self[op], [None] * len(op.shapes))

    @cached_property
    def indispensable(self) -> list[GradientEdge]:
        """The gradients to ask for in any pass: group norm crashes on channels-last input if its own is left out."""
        norms = (op for op in self.ops if op.kind == kinds.GROUP_NORM and op.inputs[0])
        with Reading():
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
        found = {id(p): name for model in self.models for name, p in self._named(model, model.named_parameters())}
        return [found[id(p)] for p in self.parameters]

    def _named(self, model: nn.Module, items: object) -> list:
        prefix = f"{type(model).__name__}[{self.models.index(model)}]." if self._several_models else ""
        return [(prefix + name, item) for name, item in items]  # type: ignore[attr-defined]

    @cached_property
    def _several_models(self) -> bool:
        return sum(next(model.parameters(), None) is not None for model in self.models) > 1

    def names_in(self, parameters: ParameterSet) -> list[str]:
        return [self.names[index] for index in parameters]

    def locate(self, op: Op) -> str:
        """Name the module that ran an operation."""
        number = sequence_number(self.nodes[op.number])
        for module in (module() for call in self.calls for span, module in call.spans if number in span):
            if module is None:
                return "the model"
            names = (name for model in self.models for name, part in model.named_modules() if part is module)
            name = next(names, "")
            return f"module '{name}' ({type(module).__name__})" if name else f"the model ({type(module).__name__})"
        return "the loss"
