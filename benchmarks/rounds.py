"""How the time for a row is shared out among its steps."""

import itertools
import math
from collections.abc import Callable

PLAIN = "plain"
TURN = 0.06  # Seconds. A shorter step is repeated within its turn, so that it meets warm caches.
FIRST_TURN = 0.15  # The interpreter needs some tens of short steps to reach its speed.
# A virtual machine gives idle pages back to its host, so the step after a wait pays about a second for each gigabyte.
LONG_STEP = 4  # Seconds. A turn has a second step unless the first took longer.
PAUSE = 0.015  # After a turn, until its threads stop spinning.


def best_seconds(turns: dict[str, Callable[[], float]], budget: float) -> dict[str, float]:
    """The best time of each step, taken in turns for `budget` seconds.

    There are at least three rounds, unless they would take over six times the budget. A contender leaves early if it is
    over twice as slow as the fastest and its step takes over a tenth of the budget. Its time is then not counted.
    """
    best, active = dict.fromkeys(turns, math.inf), list(turns)
    for rounds in itertools.count(1):
        for name in active:
            best[name] = min(best[name], turns[name]())
        fastest = min(seconds for name, seconds in best.items() if name != PLAIN)
        active = [name for name in active if name == PLAIN or best[name] <= max(2 * fastest, budget / 10)]
        length = sum(max(best[name], TURN) + PAUSE for name in active)
        if (rounds >= 3 and rounds * length > budget) or (rounds + 1) * length > 6 * budget:
            break
    return best
