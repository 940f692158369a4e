"""Python source from data. This is the only way in which a case's text reaches generated code."""

import ast
import keyword
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from xcheck.errors import XcheckError
from xcheck.parsing import parse


class Code(str):
    """An argument that a writer wrote as code, where a plain string would be quoted."""


@dataclass(frozen=True)
class Implied:
    """An argument that is left out, with the value that the framework then gives it."""

    value: Any = None


def unless(value: Any, default: Any) -> Any:
    return Implied(default) if value == default else value


def compact(sizes: Any) -> Any:
    """One number for a tuple of equal numbers."""
    is_uniform = (
        isinstance(sizes, tuple | list) and len(sizes) > 0 and all(size == sizes[0] for size in sizes)
    )
    return sizes[0] if is_uniform else sizes


def frozen(value: Any) -> Any:
    """Lists as tuples, which every framework takes."""
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value


def quote(value: Any) -> str:
    """Source that evaluates to plain data."""
    if isinstance(value, Code):
        return str(value)
    if isinstance(value, str):
        escaped = value.encode("unicode_escape").decode("ascii").replace('"', '\\"')
        return f'"{escaped}"'
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f'float("{float(value)}")'
    if value is None or isinstance(value, bool):
        return repr(value)
    if isinstance(value, int):
        return repr(int(value))
    if isinstance(value, list):
        return f"[{', '.join(map(quote, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(quote, value))}{',' if len(value) == 1 else ''})"
    # Keras would read a mapping as the name of something to import and call.
    raise XcheckError(
        f"a native argument cannot be a {'mapping' if isinstance(value, Mapping) else type(value).__name__}\n"
        "help: write a number, a string, true, false, null or a list of them"
    )


def call(function: str, /, *operands: Any, **keywords: Any) -> str:
    """A string is code among the operands, and data among the keywords."""
    parts = [operand if isinstance(operand, str) else quote(operand) for operand in operands]
    for key, value in keywords.items():
        if not isinstance(value, Implied):
            is_name = re.fullmatch("[A-Za-z][A-Za-z0-9_]*", key) and not keyword.iskeyword(key)
            parts.append(f"{key}={quote(value)}" if is_name else f"**{{{quote(key)}: {quote(value)}}}")
    return f"{function}({', '.join(parts)})"


def atom(expression: str) -> str:
    """The expression, in brackets if an operator, a subscript or a method would split it."""
    top = cast(ast.Expr, parse(expression).body[0]).value
    is_split = isinstance(top, ast.BinOp | ast.Compare | ast.UnaryOp)
    return f"({expression})" if is_split else expression


class Names:
    """Unique identifiers. All but `x` hold a digit, unlike keywords, imports and a model's own methods."""

    def __init__(self) -> None:
        self._taken = {"bfloat16"}  # A method of PyTorch's modules.

    def new(self, text: str) -> str:
        stem = "_".join(re.findall("[A-Za-z0-9]+", text))[:60].rstrip("_")
        stem = stem if stem[:1].isalpha() else f"layer_{stem}".rstrip("_")
        name, number = stem, 0
        while name in self._taken or not (name == "x" or re.search("[0-9]", name)):
            number += 1
            name = f"{stem}_{number}"
        self._taken.add(name)
        return name
