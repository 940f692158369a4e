"""One NumPy call, described for a tape and made again on other arrays."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from xcheck.tape.data import Array, Kind
from xcheck.tape.live import Mode

NARROW = ("float16", "bfloat16")

_NAMES: dict[Kind, str] = {
    "move": "getitem setitem T mT transpose permute_dims matrix_transpose swapaxes moveaxis rollaxis reshape "
    "ravel flatten squeeze expand_dims atleast_1d atleast_2d atleast_3d broadcast_to copy concatenate stack "
    "hstack vstack dstack column_stack split array_split unstack take take_along_axis flip fliplr flipud "
    "rot90 roll tile repeat diagonal array asarray asanyarray ascontiguousarray",
    "cast": "astype",
    "pad": "pad",
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "neg": "negative",
    "root": "sqrt power float_power square",
    "sum": "sum mean add.reduce",
    "matmul": "matmul dot einsum tensordot",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_FLOAT_NAMES = ("float32", "single", "f4", "<f4", "half", "f2", "<f2", *NARROW)


@dataclass(frozen=True)
class Operand:
    """Stands for an array among a call's arguments."""

    position: int


@dataclass(frozen=True)
class Call:
    op: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    written: tuple[int, ...] = ()
    """The operands that it changes. Their new values are its outputs."""

    def __call__(self, operands: Sequence[Any], mode: Mode | None = None) -> Any:
        def fill(leaf: Any) -> Any:
            if isinstance(leaf, Operand):
                return operands[leaf.position]
            return np.float64 if mode and _is_widened(leaf, mode) else leaf

        return self.function(*map_leaves(self.args, fill), **map_leaves(self.kwargs, fill))

    def step(self, operands: Sequence[Array], mode: Mode) -> list[Array]:
        own = [x.copy(order="K") if at in self.written else x for at, x in enumerate(operands)]
        result = self(own, mode)
        outputs = [own[at] for at in self.written] or [leaf for leaf in each_leaf(result) if is_array(leaf)]
        return [as_output(output, mode) for output in outputs]

    def kind(self, operands: Sequence[Any], outputs: Sequence[Any]) -> Kind:
        kind = _KINDS.get(self.op, "other")
        converts = kind == "move" and len(operands) == 1 and operands[0].dtype != outputs[0].dtype
        return "cast" if converts else kind

    def scalars(self) -> dict[str, Any]:
        """The arguments that hold no array, under NumPy's names for them."""
        names = _parameters(self.op)
        named = {names[at] if at < len(names) else str(at): arg for at, arg in enumerate(self.args)}
        return {
            name: map_leaves(arg, _plain)
            for name, arg in (named | self.kwargs).items()
            if not any(isinstance(leaf, Operand) for leaf in each_leaf(arg))
        }


def is_array(leaf: Any) -> bool:
    return issubclass(type(leaf), np.ndarray | np.generic)


def as_output(result: Any, mode: Mode) -> Array:
    """A replay's result. If NumPy computed it in float32 all the same, the twin is not exact."""
    array = np.asarray(result)
    if _is_widened(array.dtype, mode):
        mode.exact = False
        return array.astype(np.float64)
    return array


def map_leaves(tree: Any, convert: Callable[[Any], Any]) -> Any:
    """Unlike a model's results, NumPy's arguments hold slices, and None means something."""
    if isinstance(tree, dict):
        return {key: map_leaves(child, convert) for key, child in tree.items()}
    if isinstance(tree, slice):
        return slice(*map_leaves((tree.start, tree.stop, tree.step), convert))
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))([map_leaves(child, convert) for child in tree])
    return convert(tree)


def each_leaf(tree: Any) -> Iterator[Any]:
    found: list[Any] = []
    map_leaves(tree, found.append)
    return iter(found)


def _dtype_name(leaf: Any) -> str | None:
    if isinstance(leaf, np.dtype) or (isinstance(leaf, type) and issubclass(leaf, np.generic)):
        return np.dtype(leaf).name
    return np.dtype(leaf).name if isinstance(leaf, str) and leaf in _FLOAT_NAMES else None


def _is_widened(leaf: Any, mode: Mode) -> bool:
    name = _dtype_name(leaf) if mode.wide else None
    return name == "float32" or (mode.unrounded and name in NARROW)


def _plain(leaf: Any) -> Any:
    if leaf is None or leaf is Ellipsis or isinstance(leaf, int | float | str):
        return leaf
    return _dtype_name(leaf) or getattr(leaf, "__name__", type(leaf).__name__)


@cache
def _parameters(op: str) -> tuple[str, ...]:
    function = getattr(np, op, None)
    if isinstance(function, np.ufunc):
        return ("x1", "x2")
    try:
        parameters = inspect.signature(function).parameters.values()  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return ("a", "key", "value") if op.endswith("etitem") else ()
    return tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
