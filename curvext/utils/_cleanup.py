"""Dropping the tensors that BackPACK's hooks expect on a module."""

import re

from torch import Tensor, nn


def memory_cleanup(module: nn.Module) -> None:
    """Remove the tensors `output`, `input0`, `input1`, … from one module, as BackPACK's function of this name does.

    curvext stores none of them, so this matters only where a forward hook of yours does. Results stay, and so does a
    submodule, a parameter or a buffer of such a name.
    """
    for name, value in list(vars(module).items()):
        if isinstance(value, Tensor) and re.fullmatch(r"output|input\d+", name):
            delattr(module, name)
