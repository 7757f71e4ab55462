"""Dynamo's guards: the Python state that a function reads, found from the bytecode that it runs.

Importing this loads the whole compiler, which takes seconds.
"""

import builtins
import logging
import random
import warnings
from collections.abc import Callable
from functools import partial
from operator import call, is_
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import torch
from torch._dynamo import config
from torch._dynamo.convert_frame import compile_frame, get_compile_id
from torch._dynamo.guards import CheckFunctionManager, GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, NumpyTensorSource, get_local_source_name
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import dynamo_timed, get_metrics_context
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr
from torch._dynamo.variables.user_defined import UserDefinedClassVariable
from torch._guards import CompileContext, compile_context

from curvext._engine.base.torch.state import Untraceable

_SETTINGS = {
    # Every size and number is a constant.
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": False,
    "specialize_float": True,
    # By default Dynamo saves time by taking these for granted.
    "assume_dunder_attributes_remain_unchanged": False,
    "skip_guards_on_constant_func_defaults": False,
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    # Its graph is never run, so it may hold what a back end could not compile.
    "allow_rnn": True,
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
    "trace_autograd_ops": True,
    "use_numpy_random_stream": True,  # Else torch's generator would stand in for NumPy's.
}
_LOGGING = "debug", "info", "warning"  # How the names of a logger's methods begin, as `warning_once` does.


class Guards:
    """Tells whether `function(batch, state)` would take the same course again. The function itself is never run.

    The tensors of `batch` may be replaced by like ones. All others must stay the same objects.

    Raises:
        Untraceable: If Dynamo cannot follow the function, or the function changes Python's state.
    """

    def __init__(self, function: Callable[[Any, Any], Any], batch: Any, state: Any) -> None:
        self._state = state
        logs = {method for name, method in vars(logging.Logger).items() if name.startswith(_LOGGING)}
        code, scope, generator = function.__code__, {"batch": batch, "state": state}, random.getstate()
        namespace = dict(function.__globals__)  # Dynamo writes to it.
        cells: Any = ()
        try:
            with (
                compile_context(CompileContext(get_compile_id({}))),
                get_metrics_context(),
                dynamo_timed("curvext"),
                config.patch(_SETTINGS | {"ignore_logging_functions": {warnings.warn, *logs}}),
            ):
                with torch_function_mode_stack_state_mgr:
                    found: Any = compile_frame(
                        code, namespace, scope, vars(builtins), cells, self._inspect, True, set()
                    )
                self._checks = _Checks(code, found.tracer_output.output_graph)
        except Exception as error:
            raise _explained(error) from error
        finally:
            random.setstate(generator)
        self._lookups = _Lookups([*self._met, *self._checks.kept], self._codes)
        self._arrays = [(each, each.tobytes()) for each in self._checks.kept if isinstance(each, np.ndarray)]
        self._met.clear()  # The batch is among them.

    def hold(self, batch: Any) -> bool:
        if not self._checks.guard_manager.check({"batch": batch, "state": self._state}):
            return False
        return self._lookups.hold() and all(array.tobytes() == content for array, content in self._arrays)

    def _inspect(self, graph: torch.fx.GraphModule, inputs: list) -> torch.fx.GraphModule:
        """Stand in for a back end, and guard what Dynamo would hand to its graph or replay after it."""
        output = InstructionTranslator.current_tx().output
        if output.random_calls:
            raise Untraceable("it draws random numbers from Python")
        classes = [s for s, each in output.variable_tracker_cache.items() if type(each) is UserDefinedClassVariable]
        for source in (*output.input_source_to_var, *classes):
            source = source.base if isinstance(source, NumpyTensorSource) else source
            if get_local_source_name(source) != "batch":
                install_guard(source.make_guard(GuardBuilder.ID_MATCH))
        effects = output.side_effects
        self._met, self._codes = list(effects.keepalive), list(output.tracing_context.traced_code)
        for variable in effects._get_modified_vars():
            if isinstance(variable.mutation_type, AttributeMutationExisting | ValueMutationExisting):
                _require_restored(variable, effects.store_attr_mutations.get(variable, {}))
        return graph


class _Lookups:
    """What Dynamo takes for granted: the methods of classes, and that no key is added to a dict or a Python module.

    A layer's hooks are such dicts.
    """

    def __init__(self, objects: list, codes: list[CodeType]) -> None:
        names = {name for code in codes for name in (code.co_name, *code.co_names)}
        kinds = {each if isinstance(each, type) else type(each) for each in objects}
        places = {(base, name) for kind in kinds for name in names.intersection(dir(kind)) for base in kind.__mro__}
        self._getters = [partial(vars(base).get, name) for base, name in places if base is not object]
        self._dicts = [each for each in objects if isinstance(each, dict)]
        self._attributes, self._lengths = list(map(call, self._getters)), list(map(len, self._dicts))
        words = {word for code in codes for word in code.co_consts if isinstance(word, str) and word.isidentifier()}
        modules = {each for each in objects if isinstance(each, ModuleType) and not each.__name__.startswith("torch")}
        self._absent = [(vars(module).keys(), words - vars(module).keys()) for module in modules]

    def hold(self) -> bool:
        return (
            list(map(len, self._dicts)) == self._lengths
            and all(map(is_, map(call, self._getters), self._attributes))
            and all(keys.isdisjoint(words) for keys, words in self._absent)
        )


def _require_restored(variable: Any, attributes: dict[str, Any]) -> None:
    """A function may set an attribute and set it back, as Hugging Face models do."""
    holder, missing = getattr(variable, "value", None), object()
    for name, last in attributes.items():
        if not last.is_python_constant() or last.as_python_constant() is not getattr(holder, name, missing):
            raise Untraceable(f"it changes an attribute or a variable, '{name}'")
        install_guard(AttrSource(variable.source, name).make_guard(GuardBuilder.ID_MATCH))
    if not attributes:
        raise Untraceable("it changes a list, a dict or another object")


class _Checks(CheckFunctionManager):
    """Keeps the objects whose `id` it compares, so that no other can get it."""

    def __init__(self, *arguments: Any) -> None:
        self.kept: list = []
        super().__init__(*arguments)

    def id_ref(self, obj: object, obj_str: str) -> int:
        self.kept.append(obj)
        return id(obj)


def _explained(error: Exception) -> Untraceable:
    if isinstance(cause := getattr(error, "inner_exception", error), Untraceable):
        return cause
    frames = getattr(error, "real_stack", None)
    place = f" {frames[-1].filename}:{frames[-1].lineno}, `{frames[-1].line}`" if frames else " it"
    reason = str(cause).strip().partition("\n")[0][:200]
    return Untraceable(f"Dynamo cannot follow{place} ({reason})")
