"""Nested arguments and results, with a dotted name for each leaf."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from types import ModuleType
from typing import Any

import numpy as np

from xcheck.tape.data import Array
from xcheck.tape.protocol import Inputs

_DEEPEST = 8


def leaves(tree: Any, name: str = "", above: tuple[int, ...] = ()) -> dict[str, Any]:
    """Everything in a result that is neither a container nor None. A bare result is named ''.

    Any other object, such as a cache or a distribution, counts as the tensors that it holds.
    """
    if tree is None or id(tree) in above:
        return {}
    is_object = False
    if isinstance(tree, Mapping):
        children = list(tree.items())
    elif is_dataclass(tree) and not isinstance(tree, type):
        children = [(field.name, getattr(tree, field.name)) for field in fields(tree)]
    elif isinstance(tree, tuple | list | deque):
        children = list(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    else:
        children, is_object = _attributes(tree) if len(above) < _DEEPEST else [], True
    found = {
        path: leaf
        for key, child in children
        for path, leaf in leaves(child, _join(name, key), (*above, id(tree))).items()
        if not is_object or _is_tensor(leaf)
    }
    return {name: tree} if is_object and not found else found


def _is_tensor(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def _attributes(value: object) -> list[tuple[str, Any]]:
    """Not of a model, whose weights are no result."""
    if _is_tensor(value) or callable(value) or isinstance(value, ModuleType):
        return []
    slots = (slot for cls in type(value).__mro__ for slot in vars(cls).get("__slots__", ()))
    return [
        *getattr(value, "__dict__", {}).items(),
        *((s, getattr(value, s, None)) for s in slots if s[:2] != "__"),
    ]


def map_inputs(inputs: Inputs, convert: Callable[[str, Array], Any]) -> Inputs:
    """Replace each array by `convert(name, array)`. Positional arguments are named '0', '1' and so on."""

    def visit(tree: Any, name: str) -> Any:
        if isinstance(tree, Mapping):
            return {key: visit(child, _join(name, key)) for key, child in tree.items()}
        if isinstance(tree, tuple | list):
            children = [visit(child, _join(name, key)) for key, child in enumerate(tree)]
            return children if isinstance(tree, list) else tuple(children)
        return convert(name, tree) if isinstance(tree, np.ndarray) else tree

    return Inputs(visit(inputs.args, ""), visit(inputs.kwargs, ""))


def input_arrays(inputs: Inputs) -> dict[str, Array]:
    found: dict[str, Array] = {}
    map_inputs(inputs, found.setdefault)
    return found


def _join(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)
