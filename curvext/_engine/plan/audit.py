"""Refusing a graph that does not show all that happens to the parameters."""

from contextlib import suppress

import torch
from torch import Tensor

from curvext._engine.base.errors import UnsupportedError
from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.checkpoints import KeepRecomputed
from curvext._engine.base.torch.sharding import is_sharded
from curvext._engine.graph.calls import Communicates, call_node
from curvext._engine.graph.ops import Op
from curvext._engine.plan.model_graph import ModelGraph


def audit(graph: ModelGraph) -> set[Op]:
    """Return the operations whose `backward` communicates."""
    some_unreached = len(graph.marks.leaves) < len(graph.parameters)
    for op in graph.description.foreign:
        if op.kind in kinds.OPAQUE and (op.reach or some_unreached or not graph.calls):
            where = graph.locate(op)
            raise UnsupportedError(("" if where == "the loss" else f"In {where}: ") + kinds.OPAQUE[op.kind])
    if not graph.models:
        raise UnsupportedError(
            "No extended module is in the graph of this backward pass. Call extend(model) before the forward "
            "pass, and run that outside disable(), torch.func and torch.compile."
        )
    if not graph.placement.is_sharded and any(map(is_sharded, graph.models)):
        raise UnsupportedError(
            "FSDP shards the parameters of this model from outside it. Use fully_shard in place of "
            "FullyShardedDataParallel, and extend the outermost module that it was called on."
        )
    leaves = {index: graph.nodes[op.number].variable for op, index in graph.marks.leaves.items()}
    for index, parameter in leaves.items() if graph.placement.is_sharded else enumerate(graph.parameters):
        if type(parameter.data) is not Tensor:
            raise UnsupportedError(
                f"{graph.names[index]} is of a special tensor type, for which the results are not defined. "
                "Freeze it, or store it as a plain tensor."
            )
    # A function that runs a backward pass of its own hides parameters. A call exposes it.
    functions = [op for op in graph.description.foreign if op.in_python and op.kind not in kinds.OPAQUE]
    return {op for op in functions if graph.parameters and not _runs_alone(graph, op)}


def _runs_alone(graph: ModelGraph, op: Op) -> bool:
    with suppress(Communicates), torch.no_grad(), KeepRecomputed():
        call_node(graph[op], [None] * len(op.shapes))
        return True
    return False
