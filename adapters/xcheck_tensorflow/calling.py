"""Finding what to call in a model, and giving it arguments in the form that it declares."""

import inspect
from collections.abc import Callable, Mapping
from itertools import permutations, takewhile
from typing import Any

import tensorflow as tf

from xcheck.errors import XcheckError
from xcheck.tape.trees import leaves
from xcheck_tensorflow.keras_internals import is_layer, is_model

_PLUMBING = ("Placeholder", "Identity", "NoOp")
_KERAS_2_CALL = "__inference__wrapped_model"
"""The function in which Keras 2 calls a model for its default signature."""
_MOST_GUESSED = 6
"""Inputs that are matched by dtype and shape, if they have neither names nor an order."""


def entry_point(model: Any) -> Any:
    """The model itself, or what a loaded SavedModel serves."""
    if is_layer(model):
        return model
    signatures = getattr(model, "signatures", None)
    signatures = dict(signatures) if isinstance(signatures, Mapping) else {}
    served = signatures.get("serving_default")
    method = model if callable(model) else getattr(model, "serve", None)
    # The method keeps the order of inputs and the form of outputs, where a signature has only names.
    if callable(method) and (served is None or _only_calls(served, method)):
        return method
    if served is not None or len(signatures) == 1:
        return served or signatures.popitem()[1]
    found = f"its signatures are {', '.join(sorted(signatures))}" if signatures else "it has no signature"
    raise XcheckError(
        f"this TensorFlow model ({type(model).__name__}) has no `__call__`, and {found}\n"
        "help: point at a function that calls the method or signature to compare"
    )


def _only_calls(signature: Any, method: Any) -> bool:
    """Whether the signature is the one that saving made for the method, which has a single trace."""
    ops = [op for op in signature.graph.get_operations() if op.type not in _PLUMBING]
    if len(ops) != 1 or not ops[0].type.endswith("PartitionedCall"):
        return False
    function = method if hasattr(method, "input_signature") else method.__call__
    traces = [tf.compat.as_str(each.name) for each in getattr(function, "concrete_functions", ())]
    called = ops[0].get_attr("f").name
    return traces == [called] or called.startswith(_KERAS_2_CALL)


def declared_inputs(function: Any) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The positional and keyword tensors that it takes, each with a dtype and a shape."""
    if is_layer(function):
        if not is_model(function) or not (inputs := symbolic(function, "inputs")):
            return None
        nested = symbolic(function, "input")
        return (inputs[0] if nested is None else nested,), {}
    if isinstance(function, tf.types.experimental.ConcreteFunction):
        signatures = [function.structured_input_signature]
    else:
        method = function if hasattr(function, "input_signature") else function.__call__
        if getattr(method, "input_signature", None):
            return tuple(method.input_signature), {}
        signatures = [each.structured_input_signature for each in getattr(method, "concrete_functions", ())]
    found = [
        (tuple(filter(_is_tensors, args)), {key: each for key, each in kwargs.items() if _is_tensors(each)})
        for args, kwargs in filter(None, signatures)
    ]
    forms = {repr([(name, spec.dtype, spec.shape) for name, spec in leaves(each).items()]) for each in found}
    return found[0] if len(forms) == 1 else None


def symbolic(model: Any, name: str) -> Any:
    """A Keras model's `input`, `inputs` or `output`, if it has them."""
    try:
        return getattr(model, name, None)
    except ValueError:  # How older versions of Keras 3 say that there are none yet.
        return None


def _is_tensors(tree: Any) -> bool:
    return all(isinstance(leaf, tf.TensorSpec) for leaf in tf.nest.flatten(tree))


def adapted(function: Any) -> Callable[..., Any]:
    """The function, taking its inputs as separate arguments even if it wants one list or dict of them."""
    declared = declared_inputs(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        if declared:
            args, kwargs = _as_declared(declared, args, kwargs)
        elif is_layer(function):
            args, kwargs = _as_one(function, args, kwargs)
        return function(*args, **kwargs)

    return call


def _as_one(
    layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A layer whose `call` has one parameter for data takes several tensors as a list or a dict."""
    parameters = inspect.signature(layer.call).parameters
    data = list(takewhile(lambda each: each.name not in ("training", "kwargs"), parameters.values()))
    if not data or data[0].kind is inspect.Parameter.VAR_POSITIONAL:
        return args, kwargs
    if len(args) > len(data) and all(map(tf.is_tensor, args)):
        return (list(args),), kwargs
    if not args and data[0].name in kwargs:  # tf_keras wants the first one by position.
        return (kwargs.pop(data[0].name),), kwargs
    if not args:
        return ({key: kwargs.pop(key) for key in list(kwargs) if tf.is_tensor(kwargs[key])},), kwargs
    return args, kwargs


def _as_declared(
    declared: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    paths = leaves(declared)
    specs = list(paths.values())
    named = dict(kwargs)
    listed: list[Any] = []
    for argument in args:
        if isinstance(argument, Mapping):
            named |= argument
        else:
            listed += leaves(argument).values()
    given = {}
    for path, spec in paths.items():
        if name := next((name for name in (path.rpartition(".")[2], spec.name) if name in named), None):
            given[id(spec)] = named.pop(name)
    rest = [spec for spec in specs if id(spec) not in given]
    if (
        len(rest) != len(listed)
        or any(name not in kwargs for name in named)
        or not all(map(tf.is_tensor, listed))
    ):
        return args, kwargs  # The model words the error, or takes them after all.
    if len(rest) > 1 and not all(path.replace(".", "").isdigit() for path in paths):
        listed = _only_order(rest, listed)
    given |= {id(spec): tensor for spec, tensor in zip(rest, listed, strict=True)}
    args, kwargs = tf.nest.map_structure(lambda spec: _as_dtype(given[id(spec)], spec.dtype), declared)
    return args, kwargs | named


def _only_order(specs: list[Any], tensors: list[Any]) -> list[Any]:
    def fits(spec: Any, tensor: Any) -> bool:
        same_kind = tf.as_dtype(spec.dtype).is_floating == tensor.dtype.is_floating
        return bool(same_kind and tensor.shape.is_compatible_with(spec.shape))

    orders = permutations(tensors) if len(tensors) <= _MOST_GUESSED else ()
    fitting = [order for order in orders if all(map(fits, specs, order))]
    if len(fitting) != 1:
        names = ", ".join(sorted(str(spec.name) for spec in specs))
        raise XcheckError(
            f"the TensorFlow model takes its inputs by name ({names}), and shapes do not tell them apart\n"
            "help: give the inputs under those names"
        )
    return list(fitting[0])


def _as_dtype(tensor: Any, name: Any) -> Any:
    """Floats never become integers: the model should refuse them."""
    dtype = tf.as_dtype(name)
    if not tf.is_tensor(tensor) or (tensor.dtype.is_floating and not dtype.is_floating):
        return tensor
    return tf.cast(tensor, dtype)
