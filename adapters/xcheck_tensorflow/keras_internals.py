"""Every use of the private API of Keras 3 and tf_keras. Neither is imported here."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from inspect import signature
from types import FrameType
from typing import Any
from weakref import finalize

from xcheck.tape.frames import calling_lines, is_users

PACKAGES = ("keras", "tf_keras")
_NODE_MODULES = {"keras": "keras.src.ops.node", "tf_keras": "tf_keras.src.engine.node"}
_GRAPH_RUNNERS = ("_run_through_graph", "_run_internal_graph")

_noted: dict[int, tuple[str, ...]] = {}
"""By `id`, the user's stack where each layer, or node of a functional model, was constructed."""


def _imported() -> list[Any]:
    return [sys.modules[name] for name in PACKAGES if sys.modules.get(name)]


def is_layer(thing: object) -> bool:
    return any(isinstance(thing, keras.layers.Layer) for keras in _imported())


def is_model(thing: object) -> bool:
    return any(isinstance(thing, keras.Model) for keras in _imported())


def is_metric(thing: object) -> bool:
    return any(isinstance(thing, keras.metrics.Metric) for keras in _imported())


def stock_classes(thing: object) -> dict[str, str]:
    """The names of the Keras classes that it is an instance of, each with its package."""
    packages = {cls.__name__: cls.__module__.partition(".")[0] for cls in type(thing).__mro__}
    return {name: package for name, package in packages.items() if package in PACKAGES}


def sublayers(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def learned_weights(layer: Any) -> list[Any]:
    """The layer's own weights that training changes, unless it is frozen."""
    return list(vars(layer).get("_trainable_variables") or vars(layer).get("_trainable_weights") or ())


def constructed_at(thing: object) -> tuple[str, ...]:
    return _noted.get(id(thing), ())


def called_at(frame: FrameType) -> tuple[str, ...] | None:
    """If this frame runs a node of a functional model, the user's stack where the node was made."""
    if frame.f_code.co_name not in _GRAPH_RUNNERS or (node := frame.f_locals.get("node")) is None:
        return None
    return constructed_at(node) or constructed_at(getattr(node, "operation", None) or node.layer)


def _by_sequential() -> bool:
    """A Sequential calls all its layers again at each `add`, so that call says nothing about a layer."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not is_users(frame.f_code.co_filename):
        if frame.f_code.co_filename.endswith("sequential.py"):
            return True
        frame = frame.f_back
    return False


@contextmanager
def _noting_instances(cls: Any, skip: Callable[[], bool] = bool) -> Iterator[None]:
    real = cls.__init__

    @wraps(real)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        real(self, *args, **kwargs)
        if not skip():
            _noted[id(self)] = calling_lines()
            finalize(self, _noted.pop, id(self), None)

    vars(init)["__signature__"] = signature(real)  # Keras reads it for layers without their own `__init__`.
    cls.__init__ = init
    try:
        yield
    finally:
        cls.__init__ = real


@contextmanager
def noting() -> Iterator[None]:
    """Note where layers are constructed and called, in either package, once the user's code imports it."""
    from wrapt import register_post_import_hook

    watching = True

    def install(keras: Any) -> None:
        if watching:
            node = sys.modules[_NODE_MODULES[keras.__name__]].Node
            stack.enter_context(_noting_instances(keras.layers.Layer))
            stack.enter_context(_noting_instances(node, _by_sequential))

    with ExitStack() as stack:
        try:
            for name in PACKAGES:
                register_post_import_hook(install, name)
            yield
        finally:
            watching = False
