"""`extract`: a torch function mode that takes over the backward passes started inside it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from curvext._engine.base.errors import UnsupportedError
from curvext._engine.base.torch.modes import Interceptor, leave_mode, unintercepted
from curvext._engine.base.torch.nodes import default_cotangents
from curvext._engine.base.torch.state import is_transforming, outside_inference
from curvext._engine.plan.audit import audit
from curvext._engine.plan.explanation import describe
from curvext._engine.plan.model_graph import ModelGraph
from curvext._engine.plan.reuse import make_plan
from curvext._engine.run.call import BackwardCall, tensor_of
from curvext._engine.run.extension import Extension
from curvext._engine.run.publisher import Hook
from curvext._engine.run.results import remove_results
from curvext._engine.run.run import Job, Reader, Run
from curvext._engine.run.sharded import ShardedRun
from curvext._engine.samples.record.head import chunked_head, is_chunked_head

# What each way to start a backward pass calls its roots and their cotangents.
_ENTRY_POINTS: dict[Callable, tuple[str, str]] = {
    Tensor.backward: ("self", "gradient"),
    torch.autograd.backward: ("tensors", "grad_tensors"),
    torch.autograd.grad: ("outputs", "grad_outputs"),
}
_NAMES = {func: list(inspect.signature(func).parameters) for func in _ENTRY_POINTS}


class extract(Interceptor):  # noqa: N801
    """A context in which each backward pass also computes the extensions.

    Each leaves its result on every trainable parameter of the extended model, under its `savefield`.

    Args:
        *extensions: Instances from `curvext.extensions`. They share what work they can.
        extension_hook: Called with each module once the results of its parameters are final. Deleting a
            result there frees it before the next layer's is made.
        debug: Print how each parameter is handled, as `explain` does.
        retain_graph: Keep the graph after the pass, as `backward(retain_graph=True)` does.
        allow_coupling: Accept a model that mixes its samples. A sample's gradient is then its share of the
            gradient at each layer.
        scaler: The `GradScaler` that scaled the loss. Results are then those of the unscaled loss, and `.grad` stays
            scaled.
    """

    _skipped: tuple[type, ...] = ()  # The modules for which `extension_hook` is not called.

    def __init__(
        self,
        *extensions: Extension,
        extension_hook: Callable[[nn.Module], None] | None = None,
        debug: bool = False,
        retain_graph: bool = False,
        allow_coupling: bool = False,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        super().__init__()
        require_extensions(extensions)
        if extension_hook is not None and not callable(extension_hook):
            raise TypeError(f"extension_hook must be a function of a module, not {extension_hook!r}.")
        require_scaler(scaler)
        self._hook = extension_hook and partial(_call_unless, self._skipped, extension_hook)
        self._extensions, self._debug, self._scaler = extensions, debug, scaler
        self._retain_graph, self._allow_coupling = retain_graph, allow_coupling

    def __enter__(self) -> Self:
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        leave_mode(self)

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or is_transforming():
            return func(*args, **kwargs)
        if func not in _ENTRY_POINTS:
            return (chunked_head if is_chunked_head(func, args, kwargs) else func)(*args, **kwargs)
        with unintercepted() as outer:
            call = _parse(func, dict(zip(_NAMES[func], args)) | kwargs)
            outer = [mode for mode in outer if isinstance(mode, extract)]
            return reduce(extract._within, outer[::-1], self)._run(call) if call else func(*args, **kwargs)

    def _within(self, outer: "extract") -> "extract":
        """Return one context for two nested ones. Where both write an attribute, the inner one does."""
        hooks = [hook for hook in (self._hook, outer._hook) if hook]

        def call_hooks(module: nn.Module) -> None:
            for hook in hooks:
                hook(module)

        return extract(
            *{extension.savefield: extension for extension in outer._extensions + self._extensions}.values(),
            extension_hook=call_hooks if hooks else None,
            debug=self._debug or outer._debug,
            retain_graph=self._retain_graph or outer._retain_graph,
            allow_coupling=self._allow_coupling or outer._allow_coupling,
            scaler=self._scaler or outer._scaler,
        )

    def _run(self, call: BackwardCall) -> Any:
        call.retain_graph |= self._retain_graph
        if not (self._extensions or self._hook or self._debug):
            return call(call.inputs)
        call.scale = scale_of(self._scaler, call.cotangents[0].device)
        wanted = None if call.inputs is None else [t for t in map(tensor_of, call.inputs) if t is not None]
        graph = ModelGraph(call.roots, wanted)
        if not graph.parameters and (graph.calls or (wanted is not None and not _any_parameter(wanted))):
            if graph.calls:
                audit(graph)
            for parameter in graph.all_parameters:
                remove_results(parameter, (extension.savefield for extension in self._extensions))
            return call(call.inputs)
        return execute(
            graph, call, [each._job() for each in self._extensions], self._allow_coupling, self._hook, self._debug
        )


@outside_inference()
def execute(
    graph: ModelGraph,
    call: BackwardCall,
    jobs: Sequence[Job],
    allow_coupling: bool = False,
    hook: Hook | None = None,
    debug: bool = False,
    stores: bool = True,
) -> Any:
    """Plan and run one pass, and return what the call does."""
    run = None
    try:
        with graph.locating():
            with graph.sweeping(backward_follows=call.wants_gradients):
                plan = make_plan(graph, allow_coupling)
                if debug:
                    print(describe(graph, plan))
                run = (ShardedRun if graph.placement.is_sharded else Run)(graph, plan, call, hook, allow_coupling)
                run.prepare(jobs)
            return run.finish(stores)
    finally:
        if run is not None:
            run.close()


def compute(
    output: Tensor,
    cotangent: Tensor | None,
    parameters: Sequence[Tensor],
    ask: Callable[[Run], Reader],
    allow_coupling: bool = False,
    cheaper: str = Extension._cheaper,
) -> bool:
    """Run a backward pass for the reader that `ask` gives, which is called with each parameter's index as it is done.

    It computes no ordinary weight gradient, leaves `.grad` alone and stores nothing. Tell whether the graph had any of
    the parameters."""
    with unintercepted():
        graph = ModelGraph([output], parameters)
        if not graph.parameters:
            audit(graph)
            return False
        call = BackwardCall([output], default_cotangents([output], [cotangent]), wants_gradients=False)
        execute(graph, call, [Job("this", "", ask, cheaper)], allow_coupling, stores=False)
    return True


class backpack(extract):  # noqa: N801
    """`extract` under BackPACK's name. As there, `extension_hook` is not called on a `Sequential`."""

    _skipped = (nn.Sequential,)


def _call_unless(skipped: tuple[type, ...], hook: Callable[[nn.Module], None], module: nn.Module) -> None:
    if not isinstance(module, skipped):
        hook(module)


def require_scaler(scaler: object) -> None:
    if not isinstance(scaler, torch.amp.GradScaler | None):
        raise TypeError(f"scaler must be the torch.amp.GradScaler that scales the loss, not {scaler!r}.")


def scale_of(scaler: torch.amp.GradScaler | None, device: torch.device) -> Tensor | None:
    """Return the current factor as a tensor. `get_scale` would wait for the device."""
    return scaler.scale(torch.ones((), dtype=torch.float32, device=device)) if scaler and scaler.is_enabled() else None


def _parse(func: Callable, arguments: dict[str, Any]) -> BackwardCall | None:
    """Return the call in one form, or None for one that is left to torch."""
    roots, cotangents = (_as_tuple(arguments.get(name)) for name in _ENTRY_POINTS[func])
    inputs = _as_tuple(arguments.get("inputs"))
    options: dict[str, Any] | None = None
    if not roots or not all(isinstance(root, GradientEdge) or root.requires_grad for root in roots):
        return None
    if func is torch.autograd.grad:
        if not _any_parameter([tensor_of(target) for target in inputs or ()]):
            return None  # A derivative with respect to the input is part of a forward pass.
        if arguments.get("is_grads_batched"):
            raise UnsupportedError("extract() takes one gradient per pass. Loop instead of is_grads_batched=True.")
        options = {name: arguments[name] for name in ("allow_unused", "materialize_grads") if name in arguments}
    filled = default_cotangents(roots, cotangents or (None,) * len(roots))
    create_graph = bool(arguments.get("create_graph"))
    retain_graph = create_graph if arguments.get("retain_graph") is None else arguments["retain_graph"]
    return BackwardCall(roots, filled, inputs, bool(retain_graph), create_graph, options)


def require_extensions(extensions: tuple) -> None:
    for extension in extensions:
        if isinstance(extension, type) and issubclass(extension, Extension):
            raise TypeError(f"Pass an instance, {extension.__name__}(), not the class.")
        if not isinstance(extension, Extension):
            raise TypeError(f"Expected extensions from curvext.extensions, each as an argument, not {extension!r}.")
        extension._check()
    savefields = [extension.savefield for extension in extensions]
    if twice := {name for name in savefields if savefields.count(name) > 1}:
        raise ValueError(f"Two extensions would both write '{twice.pop()}'. Run a backward pass for each.")


def _as_tuple(value: Any) -> tuple | None:
    if value is None:
        return None
    if isinstance(value, Tensor | GradientEdge):
        return (value,)
    return tuple(value.values() if isinstance(value, Mapping) else value)


def _any_parameter(tensors: list) -> bool:
    return any(isinstance(tensor, nn.Parameter) for tensor in tensors)
