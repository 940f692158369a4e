"""Functions that NumPy lacks."""

import math
from functools import cache

import numpy as np

from xcheck.tape.data import Array

_REACH, _STEPS, _DEGREE = 40, 128, 5


def sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    y: Array = np.where(x < 0, small, 1) / (1 + small)
    return y


def softmax(x: Array, axis: int | tuple[int, ...]) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True))
    y: Array = powers / powers.sum(axis, keepdims=True)
    return y


def normal_cdf(x: Array) -> Array:
    """(1 + erf(x / sqrt(2))) / 2 to float64 accuracy, by a Taylor series around the nearest grid point."""
    clipped = np.clip(x, -_REACH, _REACH).astype(np.float64)
    nearest = np.rint(np.nan_to_num(clipped) * _STEPS)
    offset, index = clipped - nearest / _STEPS, nearest.astype(np.intp) + _REACH * _STEPS
    total = np.zeros_like(offset)
    for coefficients in reversed(_taylor()):
        total = total * offset + coefficients[index]
    return np.asarray(total, x.dtype)


@cache
def _taylor() -> list[Array]:
    grid = np.arange(-_REACH * _STEPS, _REACH * _STEPS + 1) / _STEPS
    terms = [np.array([math.erfc(-point / math.sqrt(2)) / 2 for point in grid])]
    before, derivative = np.zeros_like(grid), np.exp(-(grid**2) / 2) / math.sqrt(2 * math.pi)
    for order in range(1, _DEGREE + 1):
        terms.append(derivative / math.factorial(order))
        before, derivative = derivative, -grid * derivative - (order - 1) * before
    return terms
