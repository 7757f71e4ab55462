"""Standing between an optimizer and `.grad`, so that its step sees private gradients and nothing else."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import update_wrapper
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer, SparseAdam
from torch.utils.weak import WeakIdKeyDictionary

from curvext._engine import UnsupportedError, dismiss_scaler, invite_scaler, version_of
from curvext.privacy._adam import CorrectedAdam
from curvext.privacy._shards import local, stored_parameters

Release = Callable[[list[Tensor]], Mapping[Tensor, Tensor]]  # Ends a batch, and gives the parameters' gradients.

GATE = "_curvext_gate"
_READS_THE_LOSS = "reads the loss, which is not private. Use an optimizer that needs only gradients, such as Adam."
_SCALER = "A GradScaler skips the steps that overflow, which tells of the batch. Use bfloat16, which needs no scaler."
_released = WeakIdKeyDictionary()  # The gradients that steps left behind, each with its version at that time.


class Gate:
    """Takes the place of an optimizer's `step`. Hooks would not do: they fire again in `super().step()`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._step: Callable[..., Any] = optimizer.step
        self._model: nn.Module
        self.release: Release

        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return self._private_step(*args, **kwargs)

        # Schedulers want a method, and look for their own mark on it.
        optimizer.step = MethodType(update_wrapper(step, self._step), optimizer)  # type: ignore[method-assign]
        step.__signature__ = inspect.signature(type(optimizer).step)  # type: ignore[attr-defined]
        invite_scaler(optimizer)
        vars(optimizer)[GATE] = self

    def __reduce__(self) -> tuple:
        """A copy of an optimizer has its plain step, so a copy of the gate takes that over again."""
        return Gate, (self._optimizer,), {"_model": self._model, "release": self.release}

    @classmethod
    def before(cls, optimizer: Optimizer, model: nn.Module, release: Release) -> tuple["Gate", Release | None]:
        """An optimizer has one gate, which serves the latest caller. Return it, and whom it served so far."""
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}.")
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):  # Accelerate's or Lightning's.
            if getattr(optimizer, "scaler", None) is not None:
                raise UnsupportedError(_SCALER)
            optimizer = inner
        if isinstance(optimizer, LBFGS):
            raise UnsupportedError(f"L-BFGS {_READS_THE_LOSS}")
        _require_own_parameters(optimizer, stored_parameters(model))
        gate = vars(optimizer).get(GATE) or cls(optimizer)
        earlier = vars(gate).get("release")
        gate._model, gate.release = model, release
        return gate, earlier

    def announce_noise(self, deviation: float) -> None:
        if isinstance(self._optimizer, CorrectedAdam):
            self._optimizer.noise_deviation = deviation

    def _private_step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        if dismiss_scaler(self._optimizer):
            raise UnsupportedError(_SCALER)
        if closure is None:
            with self._private_gradients():
                return self._step(None, *args, **kwargs) if args else self._step(**kwargs)
        with torch.enable_grad():
            loss = closure()
        sealed = _SealedLoss()
        with self._private_gradients():
            returned = self._step(sealed.hand_over, *args, **kwargs)
        return loss if returned is sealed else returned

    @contextmanager
    def _private_gradients(self) -> Iterator[None]:
        parameters = stored_parameters(self._model)
        _require_own_parameters(self._optimizer, parameters)
        _require_no_other_gradient(self._model, parameters)
        gradients = self.release([parameter for parameter in parameters if parameter.requires_grad])
        _set_gradients(parameters, gradients, sparse=isinstance(self._optimizer, SparseAdam))
        try:
            yield
        finally:  # Some optimizers work on `.grad` in place.
            _released.update((p.grad, _version(p.grad)) for p in parameters if p.grad is not None)


class _SealedLoss:
    """What the optimizer gets from the closure. It can be returned, and no more."""

    _is_handed_over = False

    def hand_over(self) -> "_SealedLoss":
        if self._is_handed_over:
            raise UnsupportedError(
                "The optimizer calls the closure a second time, but a batch gives one private gradient. Use an "
                "optimizer that calls it once."
            )
        self._is_handed_over = True
        return self

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(f"The optimizer {_READS_THE_LOSS}")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __float__ = __bool__ = __lt__ = __le__ = __gt__ = __ge__ = __neg__ = __abs__ = __pow__ = __getitem__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __torch_function__: Any = classmethod(_refuse)  # type: ignore[arg-type]


def _version(gradient: Tensor) -> tuple[int, int]:
    return version_of(gradient), version_of(local(gradient))  # FSDP adds to the local part.


def _set_gradients(parameters: list[Tensor], gradients: Mapping[Tensor, Tensor], sparse: bool) -> None:
    for parameter in parameters:  # One that was frozen must not be moved by its last gradient again.
        gradient = gradients.get(parameter)
        parameter.grad = gradient.to_sparse(min(gradient.ndim, 1)) if sparse and gradient is not None else gradient


def _require_own_parameters(optimizer: Optimizer, parameters: list[Tensor]) -> None:
    own = set(parameters)
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        if parameter not in own and (parameter.requires_grad or parameter.grad is not None):
            raise UnsupportedError(
                f"The optimizer has a parameter of shape {list(parameter.shape)} that is not the model's, so it would "
                "get no private gradient. Make it a part of the model, and make the optimizer after any change that "
                "replaces parameters."
            )


def _require_no_other_gradient(model: nn.Module, parameters: list[Tensor]) -> None:
    suspects = {p: p.grad for p in parameters if p.grad is not None and _released.get(p.grad) != _version(p.grad)}
    # Zeros are what `zero_grad(set_to_none=False)` leaves. One read serves all.
    flags = [(g.coalesce().values() if g.is_sparse else local(g)).any() for g in suspects.values()]
    if flags and any(found := torch.stack([flag.to(flags[0].device) for flag in flags]).tolist()):
        names = dict(zip(parameters, dict(model.named_parameters())))
        name = names[list(suspects)[found.index(True)]]
        raise UnsupportedError(
            f"{name} has a .grad that the engine did not make, and that is not private. Use engine.backward(losses) "
            "in place of every loss.backward(), and clear other gradients with zero_grad() before the step. For a term "
            "on public data, call its backward() from optimizer.register_step_pre_hook: it adds to the private .grad."
        )
