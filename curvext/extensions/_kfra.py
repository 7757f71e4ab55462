"""Kronecker factors from a curvature matrix that is averaged over the samples at each layer."""

from math import prod
from typing import NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from opt_einsum import contract
from torch import Tensor

from curvext._engine.collector import Collector
from curvext._engine.objective import require_predictions
from curvext._engine.plan import Plan
from curvext._engine.publisher import Reader
from curvext._engine.run import Extension, Run
from curvext._engine.sources import ExactRoot
from curvext._errors import UnsupportedError
from curvext._forms.base import Form
from curvext._forms.factors import Factors, factored_parts
from curvext._forms.moment import Moment
from curvext._forms.tally import Place, Tally
from curvext._graph import kinds
from curvext._graph.checkpoints import Reading
from curvext._graph.ops import Edge, Op, below
from curvext._graph.sweep import Step, sweep
from curvext._graph.transposes import matrix_operands
from curvext._memory import at_least_float32, chunk_size, clone, spans
from curvext._samples.owners import along, merged, reshaped
from curvext.extensions._kronecker import MAX_DIM

_SAME_FOR_ALL_SAMPLES = kinds.LINEAR_PER_ITEM | {kinds.MM, kinds.ADDMM, kinds.CONVOLUTION}


class KFRA(Extension):
    """`kfra`: Kronecker factors, laid out as those of `KFLR` with `approx="expand"`, for a chain of layers.

    One matrix G, first Σₙ Hₙ, goes down the chain as G ← Σₙ JₙᵀGJₙ / N, with Jₙ the Jacobian of each
    operation. At a layer, B sums G's diagonal blocks over the positions. G is dense, so one sample may have at
    most 16,384 activations in a layer. Branches that hold layers, and weights that are used twice, are refused.
    """

    savefield = "kfra"

    def _request(self, run: Run) -> Reader:
        require_predictions(run.plan.graph, run.plan.cut)
        descent = _Descent(run, _chain(run.plan))
        run.before_pass(descent.descend)
        return descent.result


class _Link(NamedTuple):
    """The steps from one tensor of the chain to the next: one, or several that fork and join, as in an RMS norm."""

    steps: list[Step]
    output: Edge
    input: Edge | None


def _chain(plan: Plan) -> list[_Link]:
    def refuse(cause: str) -> NoReturn:
        raise UnsupportedError(f"KFRA needs a chain of layers, but {cause}. Use KFLR or KFAC.")

    graph, links = plan.graph, []
    if len(plan.cut.predictions) > 1:
        refuse("the loss reads several predictions")
    if plan.reused:
        refuse(f"{graph.names_in(plan.reused)[0]} is used more than once")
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
            links.append(_Link(steps + [step for step in copies if step[0] in read], output, next(iter(loose), None)))
            steps = []
    for edge in (link.output for link in links):
        op, (size, rest) = edge.op, divmod(prod(edge.shape), plan.n)
        owners = plan.layout.owners.get(edge)
        if rest or not owners or not merged([owners, reshaped(along(2, 0, plan.n), (plan.n, size), edge.shape)]):
            refuse(f"the samples do not lead the output of {op} in {graph.locate(op)}")
        if size > MAX_DIM:
            refuse(f"with at most {MAX_DIM:,} activations per sample, and {graph.locate(op)} has {size:,}")
    return links


class _Descent:
    def __init__(self, run: Run, links: list[_Link]) -> None:
        self.plan, self.n, self.objective, self.links = run.plan, run.n, run.objective, links
        self.moments, self.scratch = run.moments, run.scratch
        self.tallies = [Tally(parameter, run.n, run.scratch) for parameter in run.parameters]
        self.factors = [tally.need(Factors, "expand", MAX_DIM, self.moments) for tally in self.tallies]
        self.direct: dict[int, list[Tensor]] = {}

    def result(self, index: int) -> list[Tensor]:
        return self.direct.pop(index, None) or self.factors[index].result()

    def descend(self) -> None:
        curvature = None
        for columns, place in ExactRoot().sweeps(self.objective):
            (root,) = columns.values()
            rows = root.reshape(len(root) * self.n, -1)
            term = Moment(rows.shape[1]).add_rows(rows, place.sign).result()
            curvature = term if curvature is None else curvature + term
        for link in self.links:
            if curvature is None:  # The loss is flat.
                curvature = at_least_float32(link.output.zeros(1)).new_zeros([prod(link.output.shape) // self.n] * 2)
            with Reading():
                users = [op for op, _ in link.steps if op in self.plan.uses]
                if users and not (len(link.steps) == 1 and self._by_partial_sums(users[0], curvature)):
                    self._by_columns(link, curvature)
                if link.input:
                    curvature = _average_through(link, link.input, curvature, self.n)

    def _by_partial_sums(self, op: Op, curvature: Tensor) -> bool:
        """For an ordinary linear or convolution layer, read B and the bias's block off G."""
        uses, is_convolution = self.plan.uses[op], op.kind == kinds.CONVOLUTION
        ordinary = all(u.rule and u.rule.is_linear_layer and self.plan.parameter_behind(u) is not None for u in uses)
        biases = [use for use in uses if use.rule and not use.rule.factored]
        if (
            not ordinary
            or (is_convolution and op.saved("transposed"))
            or any(u.edge.shape != op.shape[1:2] for u in biases)
        ):
            return False
        width = op.shape[1]
        inner = prod(op.shape[2:])
        blocks = curvature.view([len(curvature) // (width * inner), width, inner] * 2)

        def over_positions(equation: str) -> Tensor:
            return clone(curvature) if len(curvature) == width else contract(equation, blocks)

        def finish(index: int, form: Form | None) -> None:
            assert form is not None
            if (parts := factored_parts(form)) is None:
                self.direct[index] = [over_positions("aibcjd->ij")]
                return
            a = self.moments.factor(self.tallies[index].parameter, parts, "expand", MAX_DIM, self.scratch)
            b = over_positions("aibajb->ij")
            self.direct[index] = [a, b] if parts[0].inputs_first else [b, a]

        Collector(self.plan, 1, finish).visit(op, [Edge(op, 0).zeros(1)])
        return True

    def _by_columns(self, link: _Link, curvature: Tensor) -> None:
        """For any other layer, give every sample the same root of G / N."""
        values, vectors = torch.linalg.eigh(curvature / self.n)
        for sign in (1, -1):
            root = (vectors * values.abs().sqrt()).T[sign * values > 0]

            def finish(index: int, form: Form | None, sign: int = sign) -> None:
                if form:
                    self.tallies[index].add(form, Place(0, sign))

            for span in spans(len(root), self.objective.columns_per_sweep):
                columns = _for_all_samples(root[span], link.output, self.n)
                sweep(link.steps, {link.output: columns}, Collector(self.plan, len(columns), finish).visit)


def _for_all_samples(rows: Tensor, edge: Edge, n: int) -> Tensor:
    return rows[:, None].expand(-1, n, -1).reshape(len(rows), *edge.shape)


def _is_left_operand_alone(op: Op, source: Edge) -> bool:
    operands, _ = matrix_operands(op)
    return [slot for slot, edge in enumerate(op.inputs) if edge == source] == [min(operands)]


def _average_through(link: _Link, source: Edge, curvature: Tensor, n: int) -> Tensor:
    """Return Σₙ JₙᵀGJₙ / N."""
    op, shape, size = link.output.op, link.output.shape, prod(source.shape) // n
    kind = op.kind if len(link.steps) == 1 else None

    def pulled(columns: Tensor) -> Tensor:
        result = sweep(link.steps, {link.output: columns}).get(source, source.zeros(len(columns)))
        return at_least_float32(result).reshape(-1, size)

    def one_row_per_sample(matrix: Tensor) -> Tensor:
        padded = F.pad(matrix, (0, 0, 0, -len(matrix) % n)) if len(matrix) % n else matrix
        return pulled(padded.reshape(-1, *shape))[: len(matrix)]

    if kind in kinds.RESHAPE:
        return curvature
    if kind in kinds.POINTWISE and source.shape == shape:
        slopes = pulled(curvature.new_ones(1, *shape))
        return Moment(size).add_rows(slopes, 1 / n).result().mul_(curvature)
    if kind in (kinds.MM, kinds.ADDMM) and _is_left_operand_alone(op, source) and shape[0] == n:
        jacobian = at_least_float32(op.saved("mat2").to_dense()).T
        return Moment(size).add_pairs(jacobian, one_row_per_sample(curvature), matrix_operands(op)[1]).result()
    if kind in _SAME_FOR_ALL_SAMPLES:
        return one_row_per_sample(one_row_per_sample(curvature).T)
    average = curvature.new_zeros(size, size)
    if kind in kinds.MAX_POOL:
        chosen = op.saved("result1").flatten(2)
        channels = torch.arange(op.shape[0] * op.shape[1] // n, device=chosen.device)[:, None]
        for places in (chosen.view(n, len(channels), -1) + channels * (size // len(channels))).flatten(1):
            average.index_put_((places[:, None], places), curvature, accumulate=True)
        return average / n
    identity = torch.eye(len(curvature), dtype=curvature.dtype, device=curvature.device)
    for span in spans(len(curvature), chunk_size(curvature.device) // (n * max(size, len(curvature)))):
        left, right = (pulled(_for_all_samples(matrix[span], link.output, n)) for matrix in (identity, curvature))
        average.addmm_(left.T, right)
    return average / n
