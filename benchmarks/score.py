"""Where curvext wins, ties and loses."""

import math
from typing import NamedTuple

from benchmarks.contenders import CONTENDERS
from benchmarks.record import Row

MEASURES = {"time": "ratio", "memory": "peak_bytes"}
MARGIN = 1.2  # A cell often moves by a fifth from run to run, so figures that are closer are a tie.
OUTCOMES = ("win", "tie", "loss")


class Contest(NamedTuple):
    """One cell of curvext against the best of its peers, on one measure."""

    row: Row
    measure: str
    ours: str
    peer: str

    def figure(self, contender: str) -> float:
        """Any figure does better than a failure."""
        return self.row.cells[contender].get(MEASURES[self.measure], math.inf)

    @property
    def outcome(self) -> str:
        ours, theirs = self.figure(self.ours), self.figure(self.peer)
        if ours > MARGIN * theirs:
            return "loss"
        return "win" if theirs > MARGIN * ours else "tie"


def contests(row: Row) -> list[Contest]:
    found = []
    for measure, key in MEASURES.items():
        ours = [name for name, cell in row.cells.items() if CONTENDERS[name].is_ours and {key, "failure"} & set(cell)]
        peers = [name for name, cell in row.cells.items() if not CONTENDERS[name].is_ours and key in cell]
        for name in ours:
            # A compiled peer meets the eager step only where there is no compiled one to meet it.
            meets_compiled = CONTENDERS[name].is_compiled or len(ours) == 1
            if rivals := [peer for peer in peers if meets_compiled or not CONTENDERS[peer].is_compiled]:
                found.append(Contest(row, measure, name, min(rivals, key=lambda peer: row.cells[peer][key])))
    return found
