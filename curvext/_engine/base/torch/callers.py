"""The frames that torch's compiler puts on the stack."""

import inspect
import traceback
from pathlib import Path


def is_inside_compiled_call() -> bool:
    """Tell whether a compiled function is among the callers, also if it runs eagerly."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return any(code.co_name == "compile_wrapper" and "_dynamo" in Path(code.co_filename).parts for code in codes)
