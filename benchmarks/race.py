"""Measure the contenders of a row side by side, each in a process of its own."""

import math
from contextlib import AbstractContextManager, ExitStack
from functools import partial

from benchmarks.isolation import Failure, Worker
from benchmarks.record import Cell
from benchmarks.reference import Reference
from benchmarks.rounds import PLAIN, best_seconds
from benchmarks.trial import Trial


class Race(AbstractContextManager):
    """The rows that share a plain step, whose process stays for all of them.

    Args:
        budget: Seconds of timed rounds for each row. With none, nothing is timed.
        patience: Seconds allowed for a contender's first step, beyond eight plain steps. With none, there is no limit.
    """

    def __init__(self, trial: Trial, budget: float, patience: float | None = None):
        self._trial, self._budget, self._plain = trial, budget, Worker(trial)
        self.plain, seconds = self._plain.call(Trial.start_plain)
        self._limit = patience and patience + 8 * seconds

    def row(self, quantity: str, contenders: list[str], reference: Reference | None = None) -> dict[str, Cell]:
        cells: dict[str, Cell] = {}

        def turn(name: str, worker: Worker) -> float:
            try:
                return math.inf if "failure" in cells[name] else worker.call(Trial.turn)
            except Failure as failure:
                cells[name] = _failed(failure)
                return math.inf

        with ExitStack() as workers:
            turns = {}
            for name in contenders:
                worker = workers.enter_context(Worker(self._trial))
                try:
                    cells[name] = worker.call(Trial.start, name, quantity, reference, self._limit)
                except Failure as failure:
                    cells[name] = _failed(failure)
                if self._budget and "failure" not in cells[name]:
                    turns[name] = partial(turn, name, worker)
                else:
                    worker.close()
            if turns:
                best = best_seconds({PLAIN: partial(self._plain.call, Trial.turn), **turns}, self._budget)
                self.plain["seconds"] = min(best[PLAIN], self.plain.get("seconds", math.inf))
                for name in turns:
                    if "failure" not in cells[name]:
                        cells[name] |= {"seconds": best[name], "ratio": best[name] / best[PLAIN]}
        return cells

    def __exit__(self, *error: object) -> None:
        self._plain.close()


def _failed(failure: Failure) -> Cell:
    return {"failure": failure.kind, "detail": failure.detail}
