"""What a plan learned from the values of one pass, as questions to put to the next."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from curvext._engine.graph.graph import Graph

T = TypeVar("T")


class Guard(NamedTuple):
    """`question(graph, *arguments)` must give `answer` again. A flag on a device stands for True if it is set."""

    question: Callable
    arguments: tuple
    answer: Any = True


class GuardRecorder:
    """Reads one pass's values, and keeps a list of what it relied on. With `trusts`, tests are made later."""

    def __init__(self, graph: Graph, trusts: bool = False) -> None:
        self.graph, self._trusts = graph, trusts
        self.checks: list[Guard] = []
        self.trusted: list[Guard] = []

    def ask(self, question: Callable[..., T], *arguments: Any) -> T:
        answer = question(self.graph, *arguments)
        self.checks.append(Guard(question, arguments, answer))
        return answer

    def passes(self, test: Callable[..., Tensor | bool], *arguments: Any) -> bool:
        if has_passed := self._trusts or bool(test(self.graph, *arguments)):
            self.rely_on(test, *arguments)
            self.trusted += self.checks[-1:] if self._trusts else []
        return has_passed

    def rely_on(self, test: Callable[..., Tensor | bool], *arguments: Any) -> None:
        """Note a test of something that was just found in another way."""
        self.checks.append(Guard(test, arguments))


def still_hold(checks: Sequence[Guard], graph: Graph) -> bool:
    """Make the checks, with one read from each device."""
    flags = defaultdict(list)
    for question, arguments, expected in checks:
        answer = question(graph, *arguments)
        if isinstance(answer, Tensor) and not answer.is_cpu:
            flags[answer.device].append(answer)
        elif answer != expected:
            return False
    return all(torch.stack(each).all() for each in flags.values())
