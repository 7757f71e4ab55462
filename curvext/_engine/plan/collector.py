"""Turning the cotangents of one pass into one form per parameter, each as soon as it is complete."""

from collections import defaultdict
from collections.abc import Callable

from curvext._engine.base.torch.nodes import sequence_number
from curvext._engine.forms.base import Form
from curvext._engine.forms.joined import join
from curvext._engine.graph.calls import Cotangents
from curvext._engine.graph.graph import Graph
from curvext._engine.graph.ops import Edge, Op
from curvext._engine.plan.plan import Plan, Use
from curvext._engine.plan.rules.general import masked, through_shared


class Collector:
    """`finish(index, form)` is called once for each parameter with a use. A form of None is zero."""

    def __init__(self, graph: Graph, plan: Plan, columns: int, finish: Callable[[int, Form | None], None]) -> None:
        self.graph, self.plan, self.columns, self.finish = graph, plan, columns, finish
        self._awaited = dict(plan.arrivals)
        self._arrived: dict[Edge, list[Form]] = defaultdict(list)
        self._need_nodes: list[Edge] = []

    def visit(self, op: Op, cotangents: Cotangents) -> None:
        if (uses := self.plan.uses.get(op)) is None:
            return
        for use in uses:
            shortcut = self.plan.shortcuts.get((op, use.slot))
            form = self._form(use, cotangents)
            if shortcut:
                self.finish(shortcut[0], form.transposed() if form and shortcut[1] else form)
            else:
                self._deliver(use.edge, form)
        while self._need_nodes:  # What has to wait must not depend on nodes that will be freed meanwhile.
            if forms := self._arrived.get(self._need_nodes.pop()):
                forms[:] = [form.settled() for form in forms]

    def _form(self, use: Use, cotangents: Cotangents) -> Form | None:
        op = self.graph[use.op]
        if cotangents[0] is None and all(cotangent is None for cotangent in cotangents):
            if not use.edge.op.reach & self.plan.reused:
                return None
            # The uses of one parameter are joined into the same structure in every sweep.
            cotangents = [edge.zeros(self.columns) for edge in op.outputs]
        if use.rule and use.rows and use.rule.reads_all_outputs:
            return use.rule.form(op, use.slot, cotangents, use.rows)
        if use.rule and use.rows and (cotangent := cotangents[0]) is not None:
            if (view := use.rule.view(op)) != op.shape:
                cotangent = cotangent.reshape(self.columns, *view)
            form = use.rule.form(op, use.slot, cotangent, use.rows)
            form.origin = use.op
            return form
        return masked(op, use.slot, cotangents, [self.plan.layout.owners.get(e) for e in op.outputs], self.plan.n)

    def _in_forward_order(self, forms: list[Form]) -> list[Form]:
        """Repeated calls become positions, and a mask finds them by their order."""
        if len(forms) > 1 and all(form.origin for form in forms):
            forms.sort(key=lambda form: sequence_number(self.graph[form.origin].node))  # type: ignore[index]
        return forms

    def _deliver(self, edge: Edge, form: Form | None) -> None:
        pending = [(edge, form)]
        while pending:
            edge, form = pending.pop()
            op = edge.op
            if form:
                self._arrived[edge].append(form)
                self._need_nodes += [edge] if form.calls_nodes else []
            self._awaited[op] -= 1
            if self._awaited[op]:
                continue
            forms = [
                join(self._in_forward_order(parts)) if (parts := self._arrived.pop(output, None)) else None
                for output in op.outputs
            ]
            if op in self.plan.leaves:
                self.finish(self.plan.leaves[op], forms[0])
            for slot in self.plan.onward.get(op, ()):
                pending.append((op.input(slot), through_shared(self.graph[op], slot, forms) if any(forms) else None))
