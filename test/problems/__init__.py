"""Small float64 models, each named for what is awkward in it. Importing a family adds it to `PROBLEMS`."""

from test.problems import (  # noqa: F401
    attention,
    derivatives,
    functional,
    layers,
    layouts,
    losses,
    published,
    recurrent,
    sharing,
    vision,
)
from test.problems.base import PROBLEMS, build

__all__ = ["PROBLEMS", "build"]
