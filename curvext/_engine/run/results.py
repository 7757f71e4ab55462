"""Results as attributes of parameters."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor

SAVEFIELDS: set[str] = set()  # Every extension enters its own.


def store(parameter: Tensor, savefield: str, value: Any) -> None:
    attributes = vars(parameter)
    attributes[savefield] = list(value) if isinstance(value, list) else value
    if callable(value):  # It holds a graph, which cannot be pickled. Torch asks the instance for its state.
        attributes["__getstate__"] = partial(_state_without_functions, attributes)


def _state_without_functions(attributes: dict[str, Any]) -> dict[str, Any]:
    functions = {name for name in SAVEFIELDS if callable(attributes.get(name))} | {"__getstate__"}
    return {name: value for name, value in attributes.items() if name not in functions}


def remove_results(parameter: Tensor, savefields: Iterable[str]) -> None:
    for savefield in savefields:
        vars(parameter).pop(savefield, None)


def remove_all_results(parameter: Tensor) -> None:
    remove_results(parameter, [*SAVEFIELDS, "__getstate__"])
