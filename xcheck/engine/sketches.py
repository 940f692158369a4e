"""A baseline keeps each gradient, and each result of a probe, as 16 signed sums.

A difference anywhere shows in them at its true size.
The cotangent and the signs are part of the baseline format. They come from a standard hash, never a seed.
"""

import math
from hashlib import shake_128

import numpy as np

from xcheck.tape.data import Array, Shape

SUMS = 16


def _bytes(word: bytes, count: int) -> Array:
    return np.frombuffer(shake_128(word).digest(count), np.int8)


_COTANGENT = ((_bytes(b"cotangent", 4093) + 0.5) / 64).astype(np.float32)
_SIGNS = np.where(_bytes(b"signs", 251 * SUMS) < 0, -1.0, 1.0)


def fixed_cotangent(shape: Shape, shift: int = 0) -> Array:
    return np.resize(np.roll(_COTANGENT, shift), shape)


def sketch(gradient: Array) -> Array:
    """Element i goes into sum i mod 16."""
    flat = np.ravel([gradient.real, gradient.imag] if gradient.dtype.kind == "c" else gradient)
    whole = flat.size - flat.size % _SIGNS.size
    with np.errstate(all="ignore"):
        folded = flat[:whole].reshape(-1, _SIGNS.size).sum(0, np.float64)
        folded[: flat.size - whole] += flat[whole:]
        return np.asarray((folded * _SIGNS).reshape(-1, SUMS).sum(0), np.float32)


def sketch_of_result(result: Array, recorded: Array) -> Array:
    """Of a probe's result, without the places that the recorded one shows to be masked."""
    is_masked = ~(recorded.real > -1e4) | (recorded.real == np.inf) | (np.abs(result.real + 1e30) < 1e29)
    return sketch(np.where(is_masked, 0, result))


def spread(sums: Array, shape: Shape) -> Array:
    """A tensor as long as the sketch, which the engine can measure like any gradient."""
    scale = math.sqrt(max(math.prod(shape) / SUMS, 1))
    return np.resize(sums / np.float32(scale), shape)
