"""The mark that `extend` leaves on each module."""

import weakref

from torch import nn
from torch.utils.hooks import RemovableHandle

MARK = "_curvext"
_models: weakref.WeakSet["Extended"] = weakref.WeakSet()  # Lets a part that is called alone find its whole.


class Extended:
    """The mark on an extended module. `model` is the module itself if it was the one given to `extend`."""

    __module__ = "curvext._engine.hooks"  # Where stored models look for it.

    def __init__(self, model: nn.Module | None, batch_dim: int, handles: list[RemovableHandle]) -> None:
        self.model = None if model is None else weakref.ref(model)
        self.batch_dim, self.handles = batch_dim, handles
        if model is not None:
            _models.add(self)

    def __reduce__(self) -> tuple:
        return Extended, (self.model and self.model(), self.batch_dim, self.handles)


def whole_model(root: nn.Module) -> nn.Module:
    """Return the extended model that a called module is part of."""
    mark = vars(root).get(MARK)
    if mark is None or mark.model:
        return root
    models = (model for other in list(_models) if other.model and (model := other.model()) is not None)
    return next((model for model in models if any(part is root for part in model.modules())), root)
