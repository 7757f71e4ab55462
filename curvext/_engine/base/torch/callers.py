"""The frames that torch puts on the stack."""

import inspect
import traceback
from functools import lru_cache
from pathlib import Path
from types import CodeType
from typing import Any

from torch.autograd.function import BackwardCFunction, Function


def is_inside_compiled_call() -> bool:
    """Tell whether a compiled function is among the callers, also if it runs eagerly."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return any(code.co_name == "compile_wrapper" and "_dynamo" in Path(code.co_filename).parts for code in codes)


def running_function() -> tuple[type[Function], tuple] | None:
    """Return the outermost autograd function whose `forward` is running, with its arguments as they are now."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if _function_of(frame.f_code)]
    if not frames:
        return None
    code, values = frames[-1].f_code, frames[-1].f_locals
    args = [values.get(name) for name in code.co_varnames[: code.co_argcount]]
    args += values.get(inspect.getargs(code).varargs or "", ())
    if args and isinstance(args[0], BackwardCFunction):
        return args[0]._forward_cls, tuple(args[1:])  # type: ignore[attr-defined]
    return _function_of(code), tuple(args)


@lru_cache(1024)
def _function_of(code: CodeType) -> Any:
    """Return the autograd function with this `forward`, or None. From torch 2.14 on, `apply` leaves no frame."""
    functions = [Function]
    for function in functions:
        if getattr(inspect.unwrap(function.forward), "__code__", None) == code:
            return function
        functions += function.__subclasses__()
    return None
