"""Primitives with one right answer, done in NumPy because XLA would compile each shape.

These are moves, comparisons and single IEEE operations. Anything whose rounding is XLA's choice, such as
a sum or an exponential, stays with XLA, except in float64, where no verdict can see that choice.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np

from xcheck.tape.data import Array, Shape

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "square": np.square,
    "sqrt": np.sqrt,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "is_finite": np.isfinite,
}


def _broadcast(x: Array, *, shape: Shape, broadcast_dimensions: Shape, **_: Any) -> Array:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    ordered = x.transpose(np.argsort(broadcast_dimensions))
    return np.broadcast_to(ordered.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _reshape(x: Array, *, new_sizes: Shape, dimensions: Shape | None, **_: Any) -> Array:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _slice(x: Array, *, start_indices: Shape, limit_indices: Shape, strides: Shape | None) -> Array:
    return x[tuple(map(slice, start_indices, limit_indices, strides or (1,) * x.ndim))]


def _window(shape: Shape, starts: Sequence[Array], sizes: Shape) -> tuple[slice, ...]:
    """XLA moves a window that would overhang back inside."""
    clamped = [
        max(0, min(int(at), whole - size)) for at, whole, size in zip(starts, shape, sizes, strict=True)
    ]
    return tuple(slice(at, at + size) for at, size in zip(clamped, sizes, strict=True))


def _update(x: Array, update: Array, *starts: Array) -> Array:
    result = x.copy()
    result[_window(x.shape, starts, update.shape)] = update
    return result


def _pad(x: Array, fill: Array, *, padding_config: Sequence[tuple[int, int, int]]) -> Array:
    shape, places, crop = [], [], []
    for size, (low, high, gap) in zip(x.shape, padding_config, strict=True):
        start, span = max(low, 0), max(size + (size - 1) * gap, 0)
        shape.append(start + span + max(high, 0))
        places.append(slice(start, start + span, gap + 1))
        crop.append(slice(start - low, start + span + high))
    result = np.full(shape, fill, x.dtype)
    result[tuple(places)] = x
    return result[tuple(crop)]


def _iota(*, dtype: Any, shape: Shape, dimension: int, **_: Any) -> Array:
    counts = np.arange(shape[dimension]).astype(dtype)
    return _broadcast(counts, shape=shape, broadcast_dimensions=(dimension,))


_STRUCTURAL: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "slice": _slice,
    "dynamic_update_slice": _update,
    "pad": _pad,
    "iota": _iota,
    "stop_gradient": lambda x: x,
    "transpose": lambda x, permutation: x.transpose(permutation),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "tile": lambda x, reps: np.tile(x, reps),
    "dynamic_slice": lambda x, *starts, slice_sizes: x[_window(x.shape, starts, slice_sizes)],
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "convert_element_type": lambda x, new_dtype, **_: x.astype(new_dtype),
    "select_n": lambda which, no, yes: np.where(which, yes, no),
    "reduce_max": lambda x, axes, **_: x.max(axes),
    "reduce_min": lambda x, axes, **_: x.min(axes),
}


def _dot(x: Array, y: Array, *, dimension_numbers: Any, **_: Any) -> Array:
    def grouped(array: Array, shared: Shape, summed: Shape) -> tuple[Array, Shape]:
        kept = [axis for axis in range(array.ndim) if axis not in (*shared, *summed)]
        sizes = [tuple(array.shape[axis] for axis in axes) for axes in (shared, kept, summed)]
        return array.transpose((*shared, *kept, *summed)).reshape(*sizes[0], *map(prod, sizes[1:])), sizes[1]

    summed, shared = dimension_numbers
    (left, rows), (right, columns) = grouped(x, shared[0], summed[0]), grouped(y, shared[1], summed[1])
    result: Array = left @ right.swapaxes(-1, -2)
    return result.reshape((*left.shape[:-2], *rows, *columns))


_FLOAT64: dict[str, Callable[..., Any]] = {
    "dot_general": _dot,
    "reduce_sum": lambda x, axes, **_: x.sum(axes),
    "integer_pow": lambda x, y: x**y,
    "rsqrt": lambda x, **_: 1 / np.sqrt(x),
    "logistic": lambda x, **_: 1 / (1 + np.exp(-x)),
    "exp": lambda x, **_: np.exp(x),
    "log": lambda x, **_: np.log(x),
    "tanh": lambda x, **_: np.tanh(x),
    "sin": lambda x, **_: np.sin(x),
    "cos": lambda x, **_: np.cos(x),
}


def exact_kernel(
    name: str, params: Mapping[str, Any], ins: Sequence[Any], outs: Sequence[Any]
) -> Callable[..., Any] | None:
    """The NumPy function that equals a primitive on operands of these types, if there is one."""
    if not all(isinstance(aval.dtype, np.dtype) and aval.dtype.kind != "c" for aval in (*ins, *outs)):
        return None
    if name in _FLOAT64 and all(aval.dtype == np.float64 for aval in (*ins, *outs)):
        return partial(_FLOAT64[name], **params)
    floats_in = any(jnp.issubdtype(aval.dtype, jnp.floating) for aval in ins)
    match name:
        case "div" if not floats_in:  # XLA rounds towards zero.
            return None
        case "convert_element_type" if floats_in and outs[0].dtype.kind in "iu":  # XLA saturates.
            return None
        case "select_n" if len(ins) != 3 or ins[0].dtype != bool:
            return None
        case "reduce_max" | "reduce_min" if not ins[0].size:
            return None
    if name in _ELEMENTWISE and all(value is None for value in params.values()):
        return _ELEMENTWISE[name]
    return partial(_STRUCTURAL[name], **params) if name in _STRUCTURAL else None
