"""Tensors that both sides share, found by value."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from xcheck.engine.graph import Graph
from xcheck.engine.layout import Layout, layouts
from xcheck.engine.measure import distance, norm
from xcheck.tape.data import Array

MATCH = 4e-3
"""Tensors this close are taken for the same one. Whether they agree is judged later, in float64."""
_FEW = 32
_CHANCE = 3e-5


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


class Matcher:
    """Looks up the port's tensors among the reference's."""

    def __init__(self, graph: Graph, values: Mapping[int, Array], tolerance: float) -> None:
        self.values, self.tolerance = values, tolerance
        self._prints = {t: p for t in linkable(graph, values, values) if (p := _print(values[t]))}
        by_size = defaultdict(list)
        for tensor, found in self._prints.items():
            by_size[values[tensor].size].append((tensor, found.mean, found.spread))
        self._tables = {size: np.array(rows).T for size, rows in by_size.items()}

    def match(self, values: Mapping[int, Array], taken: Container[int]) -> list[Link]:
        """Pair each of the port's `values` with the closest free tensor, the closest pairs first."""
        options = [
            (error, tensor, found, layout)
            for tensor, value in values.items()
            for found in self._similar(value)
            if found not in taken
            for error, layout in self._arranged(found, value)
        ]
        links: dict[int, Link] = {}
        used = set()
        for _, tensor, found, layout in sorted(options, key=lambda option: option[:3]):
            if tensor not in links and found not in used:
                links[tensor] = Link(found, tensor, layout, "matched")
                used.add(found)
        return [links[tensor] for tensor in sorted(links)]

    def agrees(self, link: Link, value: Array) -> bool:
        expected = self.values[link.reference]
        found = self._prints.get(link.reference) or _print(expected)
        scale = found.spread * math.sqrt(expected.size) if found else norm(expected)
        return distance(expected, link.layout.to_reference(value)) <= self._allowed(expected.size) * scale

    def can_match(self, tensor: int) -> bool:
        return tensor in self.values and (tensor in self._prints or not _is_masked(self.values[tensor]))

    def _allowed(self, size: int) -> float:
        """A handful of numbers can be close by chance."""
        return self.tolerance if size >= _FEW else min(self.tolerance, _CHANCE)

    def _similar(self, value: Array) -> list[int]:
        if value.size not in self._tables or not (found := _print(value)):
            return []
        tensors, means, spreads = self._tables[value.size]
        slack = (self._allowed(value.size) + 1e-5) * spreads + 1e-6 * abs(found.mean)
        near = (abs(spreads - found.spread) <= slack) & (abs(means - found.mean) <= slack)
        return [int(tensor) for tensor in tensors[near]]

    def _arranged(self, tensor: int, value: Array) -> list[tuple[float, Layout]]:
        expected = self.values[tensor]
        spread, allowed = self._prints[tensor].spread, self._allowed(value.size)
        for layout in layouts(expected.shape, value.shape):
            here, there = layout.sample
            if distance(expected.flat[here], value.flat[there]) <= 8 * allowed * spread * len(here) ** 0.5:
                error = distance(expected, layout.to_reference(value)) / (spread * value.size**0.5)
                if error <= allowed:
                    return [(error, layout)]
        return []


def linkable(graph: Graph, tensors: Iterable[int], values: Mapping[int, Array]) -> list[int]:
    """The activations worth cutting at: no views, and the last of a chain of ops that changed nothing.

    So a clip that these values never reach stays in one segment with the op before it.
    """

    def is_repeated(tensor: int) -> bool:
        current = tensor
        while len(readers := graph.readers.get(current, ())) == 1 and current not in graph.ends:
            outputs = graph.nodes[readers[0]].outputs
            if not outputs or outputs[0] not in values or not _identical(values[tensor], values[outputs[0]]):
                break
            current = outputs[0]
            if graph.viewed(current) is None:
                return True
        return False

    made = (t for t in tensors if t in graph.signals and t in graph.producer and graph.viewed(t) is None)
    return [t for t in made if (t in graph.readers or t in graph.ends) and not is_repeated(t)]


def _identical(first: Array, second: Array) -> bool:
    return (
        first.shape == second.shape
        and np.array_equal(first.flat[:8], second.flat[:8])
        and np.array_equal(first, second)
    )


def _print(value: Array) -> _Print | None:
    """None for what cannot be matched safely: constants, NaN, and scores that a mask's fill dominates."""
    if value.size < 2 or _is_masked(value):
        return None
    with np.errstate(all="ignore"):
        mean = float(value.mean())
        spread = norm(value - mean) / math.sqrt(value.size)
    return _Print(mean, spread) if 1e-6 * abs(mean) < spread < math.inf else None


def _is_masked(value: Array) -> bool:
    low = float(value.min(initial=0))
    return low < -9e3 and low < -20 * abs(float(value.max()))
