"""TensorFlow's private API for getting between the user's code and its gradients and traces."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from threading import get_ident
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
from tensorflow.python.ops import gen_random_ops, gen_stateless_random_ops_v2, gradients_util, script_ops

from xcheck_tensorflow.internals import Tap


def traced_frames(error: Exception) -> list[tuple[str, int]]:
    """The source lines, innermost first, of an error in code that AutoGraph had rewritten."""
    metadata = getattr(error, "ag_error_metadata", None)
    return [(frame.filename, frame.lineno) for frame in metadata.translated_stack] if metadata else []


def python_ops() -> int:
    """Grows whenever a trace is given a Python function to call."""
    return int(script_ops._py_funcs._unique_id)


@dataclass(frozen=True)
class Request:
    """A call of `GradientTape.gradient`, flattened."""

    targets: list[Any]
    upstream: list[Any]
    sources: list[Any]
    compute: Callable[[list[Any]], list[Any]]
    """The real gradients, for some sources."""


@contextmanager
def on_gradients(handle: Callable[[Request], list[Any]]) -> Iterator[None]:
    """`handle` answers this thread's tapes, but not those inside a backward pass or a Jacobian."""
    thread, is_inside = get_ident(), False
    real = tf.GradientTape.gradient

    def shielded(method: Any) -> Any:
        @wraps(method)  # AutoGraph leaves alone what seems to be TensorFlow's.
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_inside
            outer, is_inside = is_inside, is_inside or get_ident() == thread
            try:
                return method(*args, **kwargs)
            finally:
                is_inside = outer

        return call

    @wraps(real)
    def gradient(
        tape: Any, target: Any, sources: Any, output_gradients: Any = None, *a: Any, **k: Any
    ) -> Any:
        if is_inside or get_ident() != thread or target is None:
            return real(tape, target, sources, output_gradients, *a, **k)
        targets = tf.nest.flatten(target)
        request = Request(
            targets,
            [None] * len(targets) if output_gradients is None else tf.nest.flatten(output_gradients),
            tf.nest.flatten(sources),
            lambda some: shielded(real)(tape, target, some, output_gradients, *a, **k),
        )
        return tf.nest.pack_sequence_as(sources, handle(request))

    with patch.multiple(tf.GradientTape, gradient=gradient, jacobian=shielded(tf.GradientTape.jacobian)):
        yield


@contextmanager
def on_uniform_draws(handle: Callable[[Any], Any]) -> Iterator[None]:
    """`handle` replaces this thread's uniform draws of floats, of which TensorFlow's masks are made."""
    thread = get_ident()

    def replacing(module: Any, name: str) -> Any:
        real = getattr(module, name)

        @wraps(real)
        def draw(*args: Any, **kwargs: Any) -> Any:
            return handle(real(*args, **kwargs)) if get_ident() == thread else real(*args, **kwargs)

        return patch.object(module, name, draw)

    with (
        replacing(gen_random_ops, "random_uniform"),
        replacing(gen_stateless_random_ops_v2, "stateless_random_uniform_v2"),
    ):
        yield


@contextmanager
def on_symbolic_gradients(tap: Tap, handle: Callable[[list[Any]], list[Any]]) -> Iterator[None]:
    """`handle(sources)` answers `tf.gradients`, which cannot run eagerly."""
    real = gradients_util._GradientsHelper

    def helper(ys: Any, xs: Any, *args: Any, **kwargs: Any) -> Any:
        if tap.listening and tf.executing_eagerly():
            return handle(tf.nest.flatten(xs))
        return real(ys, xs, *args, **kwargs)

    with patch.object(gradients_util, "_GradientsHelper", helper):
        yield


class Traces:
    """Private copies of `tf.function`s. The user's own traces are neither used nor added to."""

    def __init__(self) -> None:
        self._copies: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    @contextmanager
    def used(self) -> Iterator[None]:
        thread = get_ident()

        def redirected(real: Any) -> Any:
            def method(function: Any, /, *args: Any, **kwargs: Any) -> Any:
                # A subclass is a function from a SavedModel, which cannot be traced again.
                if get_ident() == thread and type(function) is Function:
                    if function not in self._copies:
                        self._copies[function] = function._clone(function.python_function)
                    function = self._copies[function]
                return real(function, *args, **kwargs)

            return method

        names = ("_call", "_get_concrete_function_garbage_collected")
        with patch.multiple(Function, **{name: redirected(getattr(Function, name)) for name in names}):
            yield
