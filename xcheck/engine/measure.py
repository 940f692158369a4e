"""Distances between tensors, and every threshold that they are held to."""

import math

import numpy as np

from xcheck.tape.data import Array

UNIT = 2.0**-24
"""The rounding of one float32 operation."""
FAULT_SCORE = 4.0
"""A difference between float64 twins is a fault above this many times the float32 rounding."""
ROUNDING_CREDIT = 1e-3
"""Float32 results further apart than this are never called equivalent."""
CHAOTIC = 1e-2
"""A probe whose float32 result is this far from its own twin decides nothing."""
FAINT = 1e-5
"""An unexplained difference below this may be a stored table or a hidden float32 step."""
FILL = 1e8
"""Mask fill values, whose size means nothing."""


def norm(array: Array) -> float:
    """The L2 norm of the ordinary elements."""
    size = _length(array)
    return size if size < FILL else _length(array[np.abs(array) < _fill_of(array)])


def distance(expected: Array, actual: Array) -> float:
    """The L2 distance, without the places where both are NaN, or both are masked."""
    if expected.shape != actual.shape:
        return math.inf
    with np.errstate(all="ignore"):
        difference = np.subtract(actual, expected, dtype=np.result_type(expected, actual, np.float32))
        if not (size := _length(difference)) < 1.0:
            fill = _fill_of(expected)
            masked = ((expected <= -fill) & (actual <= -fill)) | (expected == actual)
            size = _length(difference[~(masked | (np.isnan(expected) & np.isnan(actual)))])
    return math.inf if math.isnan(size) else size


def relative(expected: Array, actual: Array) -> float:
    return ratio(distance(expected, actual), norm(expected))


def ratio(size: float, scale: float) -> float:
    return 0.0 if size == 0 else size / scale if scale else math.inf


def is_broken(array: Array) -> bool:
    """NaN or +inf. Minus infinity is how masks are written."""
    return array.dtype.kind == "f" and array.size > 0 and not bool(array.max() < np.inf)


def _fill_of(array: Array) -> float:
    """Huge values are fills only if they stand alone, far below zero; else the tensor is simply large."""
    with np.errstate(invalid="ignore"):
        return math.inf if np.any((array > FILL / 1e3) & (array < np.inf)) else FILL


def _length(array: Array) -> float:
    flat = np.ravel(array, order="K")
    with np.errstate(all="ignore"):
        squares = float(np.einsum("i,i", flat, flat)) if flat.dtype.kind == "f" else math.inf
        if flat.dtype != np.float64 and not 1e-30 < squares < math.inf:
            squares = float(np.einsum("i,i", flat, flat, dtype=np.float64, casting="unsafe"))
    return math.sqrt(squares)
