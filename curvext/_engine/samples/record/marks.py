"""The mark that `extend` leaves on each module."""

import weakref
from typing import Any, Protocol

from torch import nn
from torch.utils.hooks import RemovableHandle

MARK = "_curvext"
_models: weakref.WeakSet["Extended"] = weakref.WeakSet()  # Lets a part that is called alone find its whole.


class CallWatcher(Protocol):
    """Hears of each call of a module that no other encloses, with the recorder."""

    def begin(self, recorder: Any, module: nn.Module, args: tuple, kwargs: dict) -> None: ...

    def end(self, recorder: Any, output: Any) -> None: ...


class Extended:
    """The mark on an extended module. `model` is the module itself if it was the one given to `extend`.

    Attributes:
        is_quiet: For training and for evaluation: whether no call so far has given the recorder anything to do.
        caller: The `id` of the module that called it last.
        was_disabled: Whether its latest call was under `disable`. A checkpoint's recomputation must do as that did.
    """

    __module__ = "curvext._engine.hooks"  # Where stored models look for it.

    def __init__(self, model: nn.Module | None, batch_dim: int, handles: list[RemovableHandle]) -> None:
        self.model = None if model is None else weakref.ref(model)
        self.batch_dim, self.handles = batch_dim, handles
        self.is_quiet: dict[bool, bool] = {}
        self.was_disabled, self.caller = False, 0
        self.watcher: weakref.ref[CallWatcher] | None = None
        if model is not None:
            _models.add(self)

    def __reduce__(self) -> tuple:
        return Extended, (self.model and self.model(), self.batch_dim, self.handles)


def watch_again(model: nn.Module) -> None:
    """Have the next forward pass watched throughout, since the model has done something new."""
    for mark in filter(None, (vars(part).get(MARK) for part in model.modules())):
        mark.is_quiet = {training: False for training, is_quiet in mark.is_quiet.items() if not is_quiet}


def whole_model(root: nn.Module) -> nn.Module:
    """Return the extended model that a called module is part of."""
    mark = vars(root).get(MARK)
    if mark is None or mark.model:
        return root
    models = (model for other in list(_models) if other.model and (model := other.model()) is not None)
    return next((model for model in models if any(part is root for part in model.modules())), root)


def watch_always(model: nn.Module, watcher: CallWatcher) -> None:
    """Keep the recorder from ever resting in an extended model."""
    for mark in filter(None, (vars(part).get(MARK) for part in model.modules())):
        mark.is_quiet, mark.watcher = {True: False, False: False}, weakref.ref(watcher)
