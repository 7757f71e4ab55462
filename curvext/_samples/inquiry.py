"""What a plan learned from the values of one pass, as questions to put to the next."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from curvext._sweep.graph import Graph

T = TypeVar("T")


class Check(NamedTuple):
    """`question(graph, *arguments)` must give `answer` again. A flag on a device stands for True if it is set."""

    question: Callable
    arguments: tuple
    answer: Any = True


class Inquiry:
    """Reads one pass's values, and keeps a list of what it relied on."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.checks: list[Check] = []

    def ask(self, question: Callable[..., T], *arguments: Any) -> T:
        answer = question(self.graph, *arguments)
        self.checks.append(Check(question, arguments, answer))
        return answer

    def rely_on(self, test: Callable[..., Tensor | bool], *arguments: Any) -> None:
        """Note a test of something that was just found in another way."""
        self.checks.append(Check(test, arguments))


def still_hold(checks: Sequence[Check], graph: Graph) -> bool:
    """Make the checks, with one read from each device."""
    flags = defaultdict(list)
    for question, arguments, expected in checks:
        answer = question(graph, *arguments)
        if isinstance(answer, Tensor) and not answer.is_cpu:
            flags[answer.device].append(answer)
        elif answer != expected:
            return False
    return all(torch.stack(each).all() for each in flags.values())
