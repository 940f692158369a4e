"""Tensors that both sides share, found by value."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Literal

import numpy as np

from xcheck.engine.graph import Graph
from xcheck.engine.layout import Layout, layouts
from xcheck.engine.measure import distance, norm
from xcheck.tape.data import Array, is_float

MATCH = 4e-3
"""Tensors this close are taken for the same one. Whether they agree is judged later, in float64."""
_FEW = 32
_CHANCE = 3e-5
_VIEWS = 4


@dataclass(frozen=True, eq=False)
class Link:
    reference: int
    port: int
    layout: Layout
    how: Literal["input", "matched", "forced", "declared"]
    """A `forced` link's values differ, and the sides agree again once the port is given the reference's.

    A `declared` one is an output, or a spec's layer: it has to agree, whatever its values.
    """
    name: str = ""


@dataclass(frozen=True)
class _Print:
    """What any arrangement of the same elements has in common."""

    mean: float
    spread: float
    low: float
    high: float


class Matcher:
    """Looks up the port's tensors among the reference's."""

    def __init__(self, reference: Graph, values: Mapping[int, Array], port: Graph, tolerance: float) -> None:
        self.reference, self.values, self.port, self.tolerance = reference, values, port, tolerance
        self._prints = {t: p for t in _linkable(reference, values) if (p := _print(values[t]))}
        by_size = defaultdict(list)
        for tensor, found in self._prints.items():
            by_size[values[tensor].size].append((tensor, found.mean, found.spread, found.low, found.high))
        self._tables = {size: np.array(rows).T for size, rows in by_size.items()}

    def match(self, values: Mapping[int, Array], ours: Container[int], theirs: Container[int]) -> list[Link]:
        """Pair the port's `values` with the closest tensors; `ours` and `theirs` are linked already."""
        options = [
            (*option, tensor, found)
            for tensor in _linkable(self.port, values)
            if tensor not in ours
            for found in self._similar(values[tensor])
            if found not in theirs and (option := self._arranged(found, tensor, values))
        ]
        links: dict[int, Link] = {}
        used = set()
        for _, link, tensor, found in sorted(options, key=lambda option: (option[0], *option[2:])):
            if (
                tensor not in links
                and found not in used
                and link.port not in ours
                and link.reference not in theirs
            ):
                links[tensor] = link
                used.add(found)
        return [links[tensor] for tensor in sorted(links)]

    def agrees(self, link: Link, value: Array) -> bool:
        expected = self.values[link.reference]
        found = self._prints.get(link.reference) or _print(expected)
        scale = found.spread * math.sqrt(expected.size) if found else norm(expected)
        return distance(expected, link.layout.to_reference(value)) <= self._allowed(expected.size) * scale

    def can_match(self, tensor: int) -> bool:
        if tensor in self._prints or tensor not in self.values:
            return tensor in self._prints
        value = self.values[tensor]
        return value.size > 0 and is_float(value) and not _is_masked(float(value.min()), float(value.max()))

    def _allowed(self, size: int) -> float:
        """A handful of numbers can be close by chance."""
        return self.tolerance if size >= _FEW else min(self.tolerance, _CHANCE)

    def _similar(self, value: Array) -> list[int]:
        if value.size not in self._tables or not (found := _print(value)):
            return []
        tensors, means, spreads, lows, highs = self._tables[value.size]
        allowed = self._allowed(value.size) + 1e-5
        slack = allowed * spreads + 1e-6 * abs(found.mean)
        near = (abs(spreads - found.spread) <= slack) & (abs(means - found.mean) <= slack)
        near &= (
            np.maximum(abs(lows - found.low), abs(highs - found.high)) <= 8 * allowed * (highs - lows) + slack
        )
        return [int(tensor) for tensor in tensors[near]]

    def _arranged(self, found: int, tensor: int, values: Mapping[int, Array]) -> tuple[float, Link] | None:
        """The tensors themselves, or else later views of them, as after a space-to-batch or a shuffle."""
        spread, allowed = self._prints[found].spread, self._allowed(values[tensor].size)
        for theirs, ours in product(
            _views(self.reference, found, self.values), _views(self.port, tensor, values)
        ):
            expected, actual = self.values[theirs], values[ours]
            for layout in layouts(expected.shape, actual.shape):
                here, there = layout.sample
                if (
                    distance(expected.flat[here], actual.flat[there])
                    <= 8 * allowed * spread * len(here) ** 0.5
                ):
                    error = distance(expected, layout.to_reference(actual)) / (spread * actual.size**0.5)
                    if error <= allowed:
                        return error, Link(theirs, ours, layout, "matched")
        return None


def _views(graph: Graph, tensor: int, values: Container[int]) -> list[int]:
    """The tensor, and the last of each chain of its rearrangements."""
    ends, pending = [tensor], [tensor]
    while pending and len(ends) < _VIEWS:
        current = pending.pop()
        moves = (graph.nodes[at] for at in graph.readers.get(current, ()) if graph.nodes[at].kind == "move")
        views = [t for node in moves for t in node.outputs if t in values and graph.viewed(t) == current]
        pending += views
        ends += [] if views or current == tensor else [current]
    return ends


def _linkable(graph: Graph, values: Mapping[int, Array]) -> Iterable[int]:
    """The activations worth cutting at: no views, and the last of a chain of ops that changed nothing.

    So a clip that these values never reach stays in one segment with the op before it.
    """

    def is_repeated(tensor: int) -> bool:
        for later in graph.successors(tensor):
            if later not in values or not _identical(values[tensor], values[later]):
                break
            if graph.viewed(later) is None:
                return graph.nodes[graph.producer[later]].kind != "sub"  # A zero mean starts a new layer.
        return False

    made = (t for t in values if t in graph.signals and t in graph.producer and graph.viewed(t) is None)
    return (t for t in made if (t in graph.readers or t in graph.ends) and not is_repeated(t))


def _identical(first: Array, second: Array) -> bool:
    return (
        first.shape == second.shape
        and np.array_equal(first.flat[:8], second.flat[:8])
        and np.array_equal(first, second)
    )


def _print(value: Array) -> _Print | None:
    """None for what cannot be matched safely: constants, NaN, and scores that a mask's fill dominates."""
    if value.size < 2 or value.dtype.kind == "c":
        return None
    low, high = float(value.min()), float(value.max())
    if not -math.inf < low < high < math.inf or _is_masked(low, high):
        return None
    with np.errstate(all="ignore"):
        mean = float(value.mean())
        spread = norm(value - mean) / math.sqrt(value.size)
    return _Print(mean, spread, low, high) if 1e-6 * abs(mean) < spread < math.inf else None


def _is_masked(low: float, high: float) -> bool:
    return low < -9e3 and low < -20 * abs(high)
