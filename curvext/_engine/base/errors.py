"""What curvext says when it cannot be fast, or cannot be right."""

import sys
import warnings
from types import FrameType


class UnsupportedError(RuntimeError):
    """The quantity is not defined for this graph, or cannot be had. The message gives cause and remedy."""


class InputError(UnsupportedError, ValueError):
    """A refusal whose cause is a shape or an index that the caller gave."""


class SlowPathWarning(UserWarning):
    """No rule covers a parameter. Its result is exact, but comes from the slower general path."""


class AssumptionWarning(UserWarning):
    """The result rests on something that could not be established. The message says what, and how to state it."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's line, where Python's default filter shows the message once."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("curvext", "torch", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def no_complex(name: str, quantity: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} is complex, for which curvext has no {quantity}. Store its real and imaginary parts, as "
        "torch.view_as_real gives them, or use gradient statistics, DiagGGNExact or TangentKernel."
    )
