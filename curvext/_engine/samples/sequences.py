"""Layouts through a recurrent layer, in which each sequence keeps to itself."""

from collections.abc import Sequence

import numpy as np

from curvext._engine.graph.ops import Op
from curvext._engine.samples.owners import NOBODY, Owners


def across_sequences(op: Op, given: Sequence[Owners | None]) -> list[Owners] | None:
    """Return the layouts of the steps and of each state, from some of them. None means that samples share a sequence.

    The inputs and the outputs are laid out alike: 0 stands for the steps, and 1 and 2 for the states.
    """
    stack, count = op.options["stack"], op.shapes[1][1]
    by_state = np.arange(count).reshape(1, -1, 1)
    if stack.sizes:
        by_step = np.concatenate([np.arange(size) for size in stack.sizes])[:, None]
    else:
        by_step = by_state.reshape(-1, 1, 1) if stack.batch_first else by_state
    sequences, owner = [by_step, *[by_state] * stack.states], np.full(count, NOBODY)
    pairs = [np.broadcast_arrays(sequences[place], owners.ids) for place, owners in enumerate(given) if owners]
    for sequence, ids in pairs:
        np.maximum.at(owner, sequence, ids)
    agree = all(((owner[sequence] == ids) | (ids == NOBODY)).all() for sequence, ids in pairs)
    return [Owners(owner[sequence]) for sequence in sequences] if agree else None
