"""Distances between tensors, as a whole and element by element, and the thresholds that they are held to."""

import math

import numpy as np

from xcheck.tape.data import Array, is_inexact

UNIT = 2.0**-24
"""The rounding of one float32 operation."""
DOUBLE_UNIT = 2.0**-42
"""The same between two float64 sides, with 11 bits to spare, as no wider twin measures their rounding."""
FAULT_SCORE = 4.0
"""A difference between float64 twins is a fault above this many times the float32 rounding."""
ROUNDING_CREDIT = 1e-3
"""Float32 results further apart than this are never called equivalent."""
CHAOTIC = 1e-2
"""A result this far from a formula is not that formula, whatever its rounding."""
FAINT = 1e-5
"""An unexplained difference below this may be a stored table or a hidden float32 step."""
FILL = 1e8
"""Mask fill values, whose size means nothing."""
_LARGEST_WHOLE = 256
"""No whole number counts as larger, so that an id which is off by one is never a small error."""
_SAMPLE = 4099


def norm(array: Array) -> float:
    """The L2 norm of the ordinary elements."""
    size = _length(array)
    if not is_inexact(array):
        return min(size, _LARGEST_WHOLE * math.sqrt(array.size))
    return size if size < FILL else _length(array[np.abs(array) < _fill_of(array)])


def distance(expected: Array, actual: Array) -> float:
    """The L2 distance, without the places where both are NaN, or both are masked."""
    if expected.shape != actual.shape:
        return math.inf
    if expected.dtype.kind in "iu" and actual.dtype.kind in "iu":  # A float cannot hold every int64.
        return _length(np.maximum(expected, actual) - np.minimum(expected, actual))
    with np.errstate(all="ignore"):
        difference = np.subtract(actual, expected, dtype=np.result_type(expected, actual, np.float32))
        if not (size := _length(difference)) < 1.0:
            size = _length(np.asarray(difference)[~_are_alike(expected, actual)])
    return math.inf if math.isnan(size) else size


def relative(expected: Array, actual: Array) -> float:
    return ratio(distance(expected, actual), norm(expected))


def ratio(size: float, scale: float) -> float:
    return 0.0 if size == 0 else size / scale if scale else math.inf


def gaps(expected: Array, actual: Array) -> Array:
    """`distance` for each element."""
    with np.errstate(all="ignore"):
        found = np.asarray(
            np.abs(np.subtract(actual, expected, dtype=np.result_type(expected, actual, float)))
        )
        if not found.max(initial=0) < FILL / 2:
            is_far = ~(found < np.minimum(np.abs(expected), np.abs(actual)) / 2)
            found[np.isnan(found)] = np.inf
            found[_are_alike(expected, actual) & is_far] = 0
    return found


def typical(array: Array) -> float:
    """The size of the smaller elements, which neither a fill nor a huge column changes.

    It is scaled so that normal values give their standard deviation.
    """
    spots = np.arange(min(array.size, _SAMPLE)) * (array.size // _SAMPLE + 1 | 1) % max(array.size, 1)
    sample = np.abs(array.flat[spots] if array.size > _SAMPLE else array.ravel())
    sample = np.sort(sample[(sample > 0) & (sample < np.inf)])
    if not sample.size:
        return 0.0
    lower = np.count_nonzero(sample < sample[-1] / 2)  # Nearly all of them may be one fill.
    return float(min(80 * sample[lower // 100], np.sqrt(np.mean(np.square(sample, dtype=float)))))


def broken(array: Array) -> Array:
    """Where it is NaN or +inf. Minus infinity is how masks are written."""
    return np.asarray(~np.isfinite(array) if array.dtype.kind == "c" else ~(array < np.inf))


def is_broken(array: Array) -> bool:
    if array.dtype.kind == "f":
        return array.size > 0 and not bool(array.max() < np.inf)
    return array.dtype.kind == "c" and bool(broken(array).any())


def _are_alike(expected: Array, actual: Array) -> Array:
    fill = _fill_of(expected)
    masked = (expected.real <= -fill) & (actual.real <= -fill)
    return np.asarray(masked | (expected == actual) | (np.isnan(expected) & np.isnan(actual)))


def _fill_of(array: Array) -> float:
    """Huge values are fills only if they stand alone, far below zero; else the tensor is simply large."""
    with np.errstate(invalid="ignore"):
        return math.inf if np.any((array.real > FILL / 1e3) & (array.real < np.inf)) else FILL


def _length(array: Array) -> float:
    flat = np.ravel(np.abs(array) if array.dtype.kind == "c" else array, order="K")
    with np.errstate(all="ignore"):
        squares = float(np.einsum("i,i", flat, flat)) if flat.dtype.kind == "f" else math.inf
        if flat.dtype != np.float64 and not 1e-30 < squares < math.inf:
            squares = float(np.einsum("i,i", flat, flat, dtype=np.float64, casting="unsafe"))
    return math.sqrt(squares)
