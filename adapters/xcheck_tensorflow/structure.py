"""The modules and variables that a model reaches, each under a dotted name."""

import dis
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import tensorflow as tf

from xcheck.tape.frames import is_users
from xcheck_tensorflow.keras_internals import is_layer, is_metric, learned_weights, stock_classes, sublayers

_GATES = {"LSTMCell": "ifgo", "ConvLSTMCell": "ifgo", "GRUCell": "zrn"}
_HOLDERS = (tf.__internal__.tracking.AutoTrackable, SimpleNamespace)
_BOOKKEEPING = ("_self_", "_tf_", "_inbound_nodes", "_outbound_nodes", "keras_api")


@dataclass(frozen=True)
class Held:
    variable: Any
    """A `tf.Variable`."""
    parameter: bool
    trainable: bool
    gates: str = ""


class Structure:
    """Keras layers are named by their names, and all else by attribute, key or Python variable."""

    def __init__(self, model: object) -> None:
        self.variables: dict[str, Held] = {}
        """The float ones."""
        self.paths: dict[int, str] = {}
        """Of each module, by its `id`."""
        self.modules: dict[str, Any] = {}
        self._seen: dict[int, object] = {}
        self._visit(model, "")
        self.model = model
        self.is_built = bool(getattr(model, "built", False) if is_layer(model) else self.variables)
        if hasattr(model, "graph_debug_info"):  # A SavedModel keeps Keras's variables in bare lists.
            named = {_dotted(held.variable): held for held in self.variables.values()}
            if len(named) == len(self.variables) and not any(name.startswith("Variable") for name in named):
                self.variables = named

    def _visit(self, thing: Any, path: str) -> None:
        if isinstance(thing, tf.Variable) or "Variable" in stock_classes(thing):
            self._hold(thing, path, thing.trainable, thing.trainable)
            return
        if not self._is_new(thing) or is_metric(thing) or "Optimizer" in stock_classes(thing):
            return
        if (
            is_layer(thing)
            or isinstance(thing, tf.__internal__.tracking.AutoTrackable)
            or is_users_object(thing)
        ):
            path = _unused(path, self.modules) if path else path
            self.paths[id(thing)] = path
            self.modules.setdefault(path, thing)
        if is_layer(thing):
            self._visit_layer(thing, path)
        for key, child in children(thing):
            self._visit(child, _join(path, key))

    def _visit_layer(self, layer: Any, path: str) -> None:
        for child in sublayers(layer):
            self._visit(child, _join(path, child.name))
        try:
            weights, trainable = layer.weights, {id(weight) for weight in layer.trainable_weights}
        except ValueError:  # tf_keras refuses to list the weights of a model that is not built.
            return
        learned = trainable | {id(weight) for weight in learned_weights(layer)}
        gates = next((_GATES[name] for name in stock_classes(layer) if name in _GATES), "")
        metrics = {id(variable) for metric in layer.metrics for variable in metric.variables}
        for weight in weights:
            if id(weight) not in metrics:
                name = _join(path, weight.name.rpartition("/")[2].partition(":")[0])
                self._hold(weight, name, id(weight) in learned, id(weight) in trainable, gates)
        if "RNN" in stock_classes(layer):
            for number, state in enumerate(tf.nest.flatten(layer.states) if layer.stateful else ()):
                self._hold(state, _join(path, f"states.{number}"), parameter=False, trainable=False)

    def _hold(self, weight: Any, name: str, parameter: bool, trainable: bool, gates: str = "") -> None:
        variable = weight if isinstance(weight, tf.Variable) else getattr(weight, "value", None)
        is_inexact = isinstance(variable, tf.Variable) and (
            variable.dtype.is_floating or variable.dtype.is_complex
        )
        if variable is not None and is_inexact and self._is_new(variable.handle):
            self.variables[_unused(name, self.variables)] = Held(variable, parameter, bool(trainable), gates)

    def _is_new(self, thing: object) -> bool:
        new = id(thing) not in self._seen
        self._seen[id(thing)] = thing
        return new


def children(thing: Any) -> Iterator[tuple[object, object]]:
    """What may lead to variables. An empty key adds nothing to the path."""
    if isinstance(thing, Mapping):
        yield from thing.items()
    elif isinstance(thing, list | tuple):
        if not all(isinstance(item, int | float | str) for item in thing):
            yield from zip(getattr(thing, "_fields", range(len(thing))), thing, strict=True)
    elif isinstance(thing, tf.types.experimental.ConcreteFunction):
        for variable in thing.variables:
            yield _dotted(variable), variable
    elif isinstance(thing, tf.types.experimental.PolymorphicFunction):
        yield "", thing.python_function
        yield from (("", function) for function in getattr(thing, "concrete_functions", ()))
    elif isinstance(thing, MethodType):
        yield "", getattr(thing.__self__, "target", thing.__self__) if _is_compiled(thing) else thing.__self__
    elif isinstance(thing, partial):
        yield from (("", thing.func), *enumerate(thing.args), *thing.keywords.items())
    elif isinstance(thing, FunctionType) and is_users(thing.__code__.co_filename):
        yield from used_by(thing)
    elif is_users_object(thing) or (not is_layer(thing) and isinstance(thing, _HOLDERS)):
        for key, child in getattr(thing, "__dict__", {}).items():
            if not key.startswith(_BOOKKEEPING) and key != "optimizer":
                yield key, child
    elif callable(thing):
        yield "", getattr(thing, "__dict__", {}).get("__wrapped__")


def _is_compiled(method: MethodType) -> bool:
    """A `tf.function` method is bound to a weak reference to its object."""
    return type(method.__self__).__name__ == "TfMethodTarget"


def used_by(function: FunctionType) -> Iterator[tuple[str, object]]:
    used = {name: function.__globals__.get(name) for name in _globals_in(function.__code__)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is not assigned yet.
            used[name] = cell.cell_contents
    for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
        used[name] = parameter.default
    for name, thing in used.items():
        is_function = isinstance(thing, FunctionType) or (callable(thing) and hasattr(thing, "__wrapped__"))
        yield "" if is_function else name, thing


def _globals_in(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_in(constant)


def is_users_object(thing: object) -> bool:
    """Whether it is a model, or may hold one, of a class that the user wrote."""
    name = type(thing).__module__
    if name.partition(".")[0] in sys.stdlib_module_names or isinstance(thing, type):
        return False
    file = getattr(sys.modules.get(name), "__file__", None)
    return file is None or is_users(file)


def _dotted(variable: Any) -> str:
    return str(variable.name.partition(":")[0].replace("/", "."))


def _join(path: str, key: object) -> str:
    return ".".join(filter(None, (path, str(key))))


def _unused(name: str, taken: Mapping[str, object]) -> str:
    candidate, number = name, 1
    while candidate in taken:
        candidate, number = f"{name}_{number}", number + 1
    return candidate
