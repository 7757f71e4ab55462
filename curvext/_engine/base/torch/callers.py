"""The frames that torch puts on the stack."""

import inspect
import traceback
from operator import itemgetter
from pathlib import Path

from torch.autograd import Function


def is_inside_compiled_call() -> bool:
    """Tell whether a compiled function is among the callers, also if it runs eagerly."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return any(code.co_name == "compile_wrapper" and "_dynamo" in Path(code.co_filename).parts for code in codes)


def running_function() -> tuple[type[Function], tuple, dict] | None:
    """Return the outermost autograd function whose `forward` is running, with the arguments of its `apply`."""
    stack = traceback.walk_stack(inspect.currentframe())
    frames = [frame for frame, _ in stack if frame.f_code is Function.apply.__code__]
    return itemgetter("cls", "args", "kwargs")(frames[-1].f_locals) if frames else None
