"""Nested arguments and results, with a dotted name for each leaf."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from xcheck.tape.data import Array
from xcheck.tape.protocol import Inputs


def leaves(tree: Any, name: str = "") -> dict[str, Any]:
    """Everything in a result that is neither a container nor None. A bare result is named ''."""
    if isinstance(tree, Mapping):
        children = list(tree.items())
    elif is_dataclass(tree) and not isinstance(tree, type):
        children = [(field.name, getattr(tree, field.name)) for field in fields(tree)]
    elif isinstance(tree, tuple | list):
        children = list(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    else:
        return {} if tree is None else {name: tree}
    return {path: leaf for key, child in children for path, leaf in leaves(child, _join(name, key)).items()}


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
