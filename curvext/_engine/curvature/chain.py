"""Cutting a plan into the links of a chain."""

from math import prod
from typing import NamedTuple, NoReturn

from curvext._engine.base.errors import UnsupportedError
from curvext._engine.base.torch import kinds
from curvext._engine.forms.reductions.input_factor import MAX_DIM
from curvext._engine.graph.ops import Edge, below
from curvext._engine.graph.sweep import Step
from curvext._engine.plan.model_graph import ModelGraph
from curvext._engine.plan.plan import Plan
from curvext._engine.samples.owners import along, merged, reshaped


class Link(NamedTuple):
    """The steps from one tensor of the chain to the next: one, or several that fork and join, as in an RMS norm."""

    steps: list[Step]
    output: Edge
    input: Edge | None


def find_chain(graph: ModelGraph, plan: Plan) -> list[Link]:
    def refuse(cause: str) -> NoReturn:
        raise UnsupportedError(f"KFRA needs a chain of layers, but {cause}. Use KFLR or KFAC.")

    links = []
    if len(plan.cut.predictions) > 1:
        refuse("the loss reads several predictions")
    if plan.reused:
        refuse(f"{graph.names_in(plan.reused)[0]} is used more than once")
    if recurrent := [op for op in plan.uses if op.kind == kinds.RECURRENCE]:
        refuse(f"{graph.locate(recurrent[0])} uses its weights at every step")
    loose = set(plan.cut.predictions)
    steps: list[Step] = []
    copies = [step for step in plan.steps if not step[0].has_data]  # Of a parameter, one for each sample.
    for op, slots in (step for step in plan.steps if step[0].has_data):
        if not steps:
            (output,) = loose
        elif any(use.rule and use.rule.is_linear_layer for use in plan.uses.get(op, ())):
            refuse(f"the graph branches at {output.op} in {graph.locate(output.op)}")
        steps.append((op, slots))
        loose = loose.difference(op.outputs).union(edge for edge in map(op.input, slots) if edge.op.has_data)
        if len(loose) <= 1:
            read = below(source for op, _ in steps for source in op.sources if not source.has_data)
            links.append(Link(steps + [step for step in copies if step[0] in read], output, next(iter(loose), None)))
            steps = []
    for edge in (link.output for link in links):
        op, (size, rest) = edge.op, divmod(prod(edge.shape), plan.n)
        owners = plan.layout.owners.get(edge)
        if rest or not owners or not merged([owners, reshaped(along(2, 0, plan.n), (plan.n, size), edge.shape)]):
            refuse(f"the samples do not lead the output of {op} in {graph.locate(op)}")
        if size > MAX_DIM:
            refuse(f"with at most {MAX_DIM:,} activations per sample, and {graph.locate(op)} has {size:,}")
    return links
