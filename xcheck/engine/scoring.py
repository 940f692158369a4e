"""One quantity of a segment on one input: do the twins differ by more than rounding explains?

A tensor is scored as a whole, by its L2 norm, and then element by element, so that a mask's fill, a huge
column or a million right elements hide nothing.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from xcheck.engine.graph import Graph
from xcheck.engine.measure import (
    FAINT,
    FAULT_SCORE,
    ROUNDING_CREDIT,
    UNIT,
    distance,
    gaps,
    is_broken,
    norm,
    ratio,
    typical,
)
from xcheck.engine.probes import REAL, Probe
from xcheck.engine.trials import OUTPUT, Request, Result, Trials
from xcheck.tape.data import Array, is_float, is_inexact

_FEW = 16  # With fewer elements, measured rounding is often small by luck.
_INEXACT = 8.0
_OWN_SIZE, _LUCK = 16.0, 64.0
"""One element may be off by this many times the tensor's relative rounding, or its own measured error."""
_NEGLIGIBLE = 1e-6
"""No element counts as smaller than this share of an ordinary tensor. A softmax leaves 1e-44 under a mask."""
_TIPPING = 2.0**-17
"""An input this near to a threshold may give either whole number, after the rounding of a long sum."""
_EXACT = 2.0**-46


@dataclass(frozen=True)
class Score:
    error: float
    rounding: float
    differs: bool = False
    is_local: bool = False
    """The figures are those of a few elements, which the whole tensor would hide."""


class Scoring:
    """`name` is `OUTPUT`, or what a gradient is taken for."""

    def __init__(self, trials: Trials, probe: Probe, name: str, twins: tuple[Result, Result]) -> None:
        self.trials, self.probe, self.name, self.twins = trials, probe, name, twins
        self.unit = trials.unit
        self._request = Request(probe, gradients=name != OUTPUT)
        self._is_exact = all(twin.exact for twin in twins)

    def score(self) -> Score:
        expected, actual = (twin.of(self.name) for twin in self.twins)
        if expected.shape != actual.shape:
            return Score(math.inf, self.unit, differs=True)
        if not (is_inexact(expected) and is_inexact(actual)):
            return self._of_whole_numbers(expected, actual)
        found = self._of_floats(expected, actual)
        if found.differs and (beyond := self._out_of_range()).any():
            return self._of_floats(*(np.where(beyond, 0, x) for x in (expected, actual)))
        return found

    def _out_of_range(self) -> Array:
        """The elements that a probe made overflow, or that lack a finite gradient where both sides do."""
        results = [*self.twins, *(self._narrow if self.probe.amplifies else ())]
        lost = [~np.isfinite(result.of(self.name)) for result in results if result.has(self.name)]
        if self.probe.amplifies or (self.name != OUTPUT and all(each.any() for each in lost)):
            return np.asarray(np.logical_or.reduce(lost))
        # Values on which the reference itself fails are none that a port must take.
        return np.asarray(self.probe is not REAL and np.isnan(self.twins[0].of(self.name)))

    def _of_whole_numbers(self, expected: Array, actual: Array) -> Score:
        wrong = np.asarray(expected != actual)
        if is_float(expected) or is_float(actual):  # One side counts in floats.
            wrong &= gaps(expected, actual) > FAULT_SCORE * self.unit
        if wrong.any():
            wrong &= ~tipping(self.trials, self.probe)
        # A probe may saturate a sigmoid, and so make ties. Float32 then makes many more.
        if wrong.any() and self.probe is not REAL:
            flips = (np.count_nonzero(a != b) for a, b in self._roundings if a.shape == b.shape)
            wrong &= np.count_nonzero(wrong) > sum(flips)
        return Score(math.sqrt(np.mean(wrong)) if wrong.any() else 0.0, 0.0, differs=bool(wrong.any()))

    def _of_floats(self, expected: Array, actual: Array) -> Score:
        gap, length = distance(expected, actual), norm(expected)
        if not gap and np.array_equal(expected, actual):
            return Score(0.0, self.unit)
        size = max(length, self._least_size(gap > FAULT_SCORE * self.unit * length))
        noise = self.unit * size
        if gap > FAULT_SCORE * noise:
            noise = self._noise(expected, gap, size)
        whole = Score(ratio(gap, size), ratio(noise, size), differs=gap > FAULT_SCORE * noise)
        is_sketch = self.trials.is_sketched(self.probe, self.name)
        if is_sketch or (whole.differs and whole.error > 100 * FAINT):
            return whole
        local = self._by_element(expected, actual, gap, length, max(whole.rounding, self.unit))
        return local if local and (not whole.differs or local.error > 100 * whole.error) else whole

    def _least_size(self, is_needed: bool) -> float:
        """A gradient that is truly zero is all rounding. So is the far tail of a GELU, even in float64."""
        if self.name != OUTPUT:
            return 1e-6 * max(norm(self.trials.cotangent), *map(norm, self.twins[0].gradients.values()))
        return self.unit * max(map(norm, self.trials.inputs(self.probe)), default=0.0) if is_needed else 0.0

    def _noise(self, expected: Array, gap: float, size: float) -> float:
        noise = max(noise_floor(self.trials, expected, exact=self._is_exact), self.unit * size)
        noise = max(noise, self.twins[0].rounding * size if self.name == OUTPUT else 0.0)
        noise = max([noise, *(own for pair in self._roundings if (own := distance(*pair)) < math.inf)])
        if gap > FAULT_SCORE * noise and (self.probe.amplifies or self.trials.is_double):
            # A recurrence may be chaotic out here, and a float64 side has no rounding to measure.
            moves = [distance(*pair) for pair in self._moves]
            return max([noise, *(move / FAULT_SCORE for move in moves if move < math.inf)])
        if FAULT_SCORE * noise < gap < FAINT * 10 * size:
            noise = max(noise, min(self._roughness(), FAINT * size))
        return noise

    def _by_element(
        self, expected: Array, actual: Array, gap: float, length: float, rounding: float
    ) -> Score | None:
        ordinary = min(length / math.sqrt(expected.size), 1.0)
        least = max(typical(expected), ordinary * (1.0 if self._is_coarse() else _NEGLIGIBLE))
        if 0 < gap <= min(FAULT_SCORE * rounding * least, 0.5):
            return None
        least = max(least, min(self._least_size(True) / math.sqrt(expected.size), 1e-3))
        rounding = max(rounding, relative_floor(self.trials, expected, exact=self._is_exact))
        errors, sizes = gaps(expected, actual), np.nan_to_num(np.abs(expected), posinf=0)
        wrong = errors > FAULT_SCORE * rounding * np.maximum(_OWN_SIZE * sizes, least)
        if (
            gap >= 1 and is_float(expected) and is_float(actual)
        ):  # An id that is held in a float is exact too.
            wrong |= (errors >= 1) & (sizes < 1 / UNIT) & (errors % 1 == 0) & (sizes % 1 == 0)
        measured = self._measured()
        while wrong.any() and (pair := next(measured, None)):
            wrong &= ~(errors <= _LUCK * np.nan_to_num(gaps(*pair), posinf=0))
        if not wrong.any():
            return None
        error = ratio(norm(errors[wrong]), norm(np.maximum(sizes[wrong], least)))
        if errors[wrong].min() >= 1 and not (errors[wrong] % 1).any():
            error = max(error, math.sqrt(np.mean(wrong)))
        return Score(error if np.isfinite(errors[wrong]).all() else math.inf, rounding, True, is_local=True)

    def _measured(self) -> Iterator[tuple[Array, Array]]:
        """The cheapest first, as each takes further runs."""
        yield from self._roundings
        yield from self._moves

    def _is_coarse(self) -> bool:
        """Whether small elements may carry the rounding of large ones, as those of a stored window do."""
        pair = self.trials.pair
        runs = zip((pair.reference, pair.port), self.trials.segment.nodes, strict=True)
        has_tables = any(
            tensor not in run.graph.data
            and is_inexact(value := run.graph.values[tensor])
            and value.size >= _FEW
            and not ((name := run.graph.weight_names.get(tensor)) and run.own[name].parameter)
            for run, nodes in runs
            for tensor in run.graph.reads(nodes)
        )
        return has_tables or pair.reference.is_stored or not self._is_exact

    @cached_property
    def _narrow(self) -> tuple[Result, Result]:
        return self.trials.run(Request(self.probe, wide=False, gradients=self.name != OUTPUT))[0]

    @property
    def _roundings(self) -> list[tuple[Array, Array]]:
        """Each side's twin, with its float32 result."""
        both = zip(self.twins, self._narrow, strict=True)
        return [(twin.of(self.name), own.of(self.name)) for twin, own in both if own.has(self.name)]

    @property
    def _moves(self) -> list[tuple[Array, Array]]:
        """Each side's twin, with what it gives when the input moves by a few units."""
        shaken = self.trials.shaken(self._request, 4 * self.unit)
        both = (pair for results in shaken for pair in zip(self.twins, results, strict=True))
        return [(twin.of(self.name), moved.of(self.name)) for twin, moved in both if moved.has(self.name)]

    def _roughness(self) -> float:
        """A twin with a hidden float32 step is not smooth over a few float32 units."""
        ups, downs = self.trials.shaken(self._request, 4 * self.unit)
        found = [
            distance(up.of(self.name) + down.of(self.name), 2 * twin.of(self.name)) / math.sqrt(6)
            for twin, up, down in zip(self.twins, ups, downs, strict=True)
            if up.has(self.name) and down.has(self.name)
        ]
        return max(found, default=0.0)


def tipping(trials: Trials, probe: Probe = REAL) -> Array:
    """The whole numbers in the output that rounding could change, as two scores that all but tie do.

    An exact tie is no matter of rounding: a convention decides it, as for `round(2.5)`.
    """
    [twins] = trials.run(Request(probe))

    def moved_by(share: float, seed: int) -> Array:
        pairs = (
            pair
            for moved in trials.shaken(Request(probe), share, seed)
            for pair in zip(twins, moved, strict=True)
        )
        outputs = [(a.of(OUTPUT), b.of(OUTPUT)) for a, b in pairs if a.has(OUTPUT) and b.has(OUTPUT)]
        return np.asarray(np.logical_or.reduce([a != b for a, b in outputs if a.shape == b.shape]), bool)

    near = np.logical_or.reduce([moved_by(_TIPPING * trials.fineness, seed) for seed in range(3)])
    return np.asarray(near & ~(moved_by(_EXACT, 0) | moved_by(_EXACT, 1)))


def sensitivity(trials: Trials) -> float:
    """How far the reference's twin moves when its input does by a few units; at least one unit."""
    [(twin, _)] = trials.run(Request())
    inputs = trials.inputs(REAL)
    unit = min((float(np.finfo(x.dtype).eps) / 2 for x in inputs), default=0.0)
    moved = trials.shaken(Request(), 4 * unit)[0][0]
    gap = distance(twin.of(OUTPUT), moved.of(OUTPUT)) if moved.has(OUTPUT) else 0.0
    size = max(map(norm, inputs), default=0.0)
    return max(gap if gap < FAINT * size else 0.0, unit * size)


def noise_floor(trials: Trials, value: Array, *, exact: bool) -> float:
    """The least rounding to allow for a tensor, whatever was measured."""
    return relative_floor(trials, value, exact=exact) * norm(value)


def relative_floor(trials: Trials, value: Array, *, exact: bool) -> float:
    pair, segment = trials.pair, trials.segment
    tables = max(
        _table_length(pair.reference.graph, segment.reference), _table_length(pair.port.graph, segment.port)
    )
    factor = max(1.0 if exact else _INEXACT, 4.0 if value.size < _FEW else 1.0, tables / 8)
    return min(factor * trials.unit, ROUNDING_CREDIT / FAULT_SCORE)


def _table_length(graph: Graph, nodes: tuple[int, ...]) -> int:
    """A stored table of sines has no twin, and its float32 error grows with the position."""
    lengths = [0]
    for at in filter(graph.computes, nodes):
        for tensor in graph.nodes[at].inputs:
            if tensor not in graph.data and is_inexact(value := graph.values[tensor].real):
                is_table = (
                    value.squeeze().ndim > 1 and value.size and not is_broken(value) and value.max() == 1
                )
                lengths += [max(value.shape)] if is_table and -1 <= value.min() < 0 else []
    return max(lengths)
