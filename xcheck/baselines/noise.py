"""Whether two arrays could be independent draws from one distribution.

Each test gives a score in standard deviations of what chance would give.
"""

import math

import numpy as np

from xcheck.tape.data import Array

LIMIT = 6.0
"""A model has thousands of tensors, and none may exceed this by chance."""
ENOUGH = 16
"""Fewer numbers say next to nothing about their distribution."""
_SAMPLE, _ROWS = 1 << 16, 256


def sample(array: Array) -> Array:
    """A float64 matrix of limited size, with rows from the whole first axis. Arrays of one shape align."""
    squeezed = parts_of(array).squeeze()
    matrix = squeezed.reshape(len(squeezed) if squeezed.ndim > 1 else 1, -1)
    rows = matrix[:: math.ceil(len(matrix) / _ROWS)]
    return np.asarray(rows[:, : _SAMPLE // len(rows)], float)


def parts_of(array: Array) -> Array:
    """A complex number is two real ones."""
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def is_discrete(x: Array) -> bool:
    """Labels, ids and masks. A few of them may coincide, or all be equal, by chance."""
    return bool(np.all(x == np.rint(x)))


def is_typed_in(x: Array) -> bool:
    """A constant, or a few short decimals such as 0.485 and 1e-5."""
    if x.size > 1 and x.min() == x.max():
        return True
    digits = 3 if x.size == 1 else 4  # One draw in a thousand has only 4.
    short = (np.float32(f"{value:.{digits}g}") == np.float32(value) for value in x.flat)
    return x.size < ENOUGH and all(short)


def correlation(first: Array, second: Array) -> float:
    """Of the elements at equal places; negative if they move against each other."""
    least = ENOUGH if is_discrete(first) or is_discrete(second) else 5
    if first.size < least or not (np.ptp(first) and np.ptp(second)):
        return 0.0
    r = np.corrcoef(_bounded(first), _bounded(second))[0, 1]
    return math.copysign(math.sqrt(-(first.size - 2) * math.log(max(1 - r**2, 1e-12))), r)


def is_plain(x: Array) -> bool:
    """Whether its elements look independent of each other."""
    return pattern(x) < LIMIT / 2 and _clustering(x) < 2


def pattern(x: Array) -> float:
    """How much elements follow their neighbours, as in a table or an image."""
    steps = np.diff(x.ravel())
    if x.size >= 12 and (np.all(steps > 0) or np.all(steps < 0)):
        return math.inf
    return max(correlation(x[:, 1:], x[:, :-1]), correlation(x[1:], x[:-1]))


def distance(first: Array, second: Array) -> float:
    """The largest of five two-sample tests. `second` shows how the elements depend on each other."""
    count = min(first.size, second.size) / _clustering(second)
    sizes = [math.sqrt(np.mean(x**2)) for x in (first, second)]
    if count < ENOUGH:  # Only another order of magnitude shows.
        is_clear = count >= 4 and not is_discrete(second) and max(sizes) > 50 * min(sizes)
        return math.inf if is_clear else 0.0
    ours, theirs = np.sort(first, axis=None), np.sort(second, axis=None)
    both = np.concatenate([ours, theirs])
    shares = [np.searchsorted(x, both, "right") / x.size for x in (ours, theirs)]
    kolmogorov_smirnov = np.abs(shares[0] - shares[1]).max() * math.sqrt(2 * count)
    # Training soon carries weights past the ends of a uniform initialiser. Each one halves the odds.
    beyond = max(np.mean(np.abs(x) > np.abs(y).max()) for x, y in ((ours, theirs), (theirs, ours)))
    ends = math.sqrt(2 * math.log(2) * beyond * count)
    squares = [(x - both.mean()) ** 2 for x in (ours, theirs)]
    moments = _welch(ours, theirs, count), _welch(squares[0], squares[1], count)
    return float(max(kolmogorov_smirnov, ends, *moments, _widths(ours, theirs, count)))


def _widths(first: Array, second: Array, count: float) -> float:
    """The ratio of the mean absolute deviations. Unlike the other scores, it grows without bound."""
    deviations = [np.abs(x - np.median(x)) for x in (first, second)]
    if not all(map(np.any, deviations)):
        return 0.0
    variance = sum(max(x.var() / x.mean() ** 2, 1.0) for x in deviations) / count
    return abs(math.log(deviations[0].mean() / deviations[1].mean())) / math.sqrt(variance)


def _bounded(x: Array) -> Array:
    """So that two outliers that happen to meet make no correlation."""
    centred = x.ravel() - np.median(x)
    return np.asarray(np.tanh(centred / (2 * np.abs(centred).mean())))


def _welch(first: Array, second: Array, count: float) -> float:
    """Student's t for equal means, as the normal score that is as rare."""
    if not (variance := first.var() + second.var()):
        return 0.0
    return math.sqrt(2 * (count - 1) * math.log1p((first.mean() - second.mean()) ** 2 / variance / 2))


def _clustering(x: Array) -> float:
    """How many elements count as one, since a row or a column was drawn together, as a padded sequence is."""
    parts = (part for part in (x, (x - x.mean()) ** 2) if part.var() and min(x.shape) > 1)
    ratios = (
        part.mean(axis).var() * part.shape[axis] / part.var() / (1 + 2 / math.sqrt(part.shape[1 - axis]))
        for part in parts
        for axis in (0, 1)
    )  # The last divisor takes off what chance gives among few rows.
    return max([1.0, *ratios])
