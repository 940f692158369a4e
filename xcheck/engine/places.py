"""Where a fault is: in the source, and within the tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from xcheck.engine.graph import Graph
from xcheck.engine.measure import norm
from xcheck.report.profile import ErrorMap
from xcheck.tape.data import Array

_MOST_LINES = 8
_MOST_CELLS = 32, 64
_NOT_FINITE = np.finfo(np.float64).max


@dataclass(frozen=True)
class Place:
    tensor: str
    lines: tuple[str, ...]
    ops: str
    """The arithmetic of the region, in the framework's words."""
    node: str | None = None

    def __str__(self) -> str:
        return f"{self.tensor} ({self.lines[0]})" if self.lines else self.tensor


def place_of(
    graph: Graph, nodes: Sequence[int], tensor: int, chosen: int | None = None, readers: Sequence[int] = ()
) -> Place:
    """The last op that computes. Nodes that only pass a tensor on are found where `readers` use it."""
    computing = [at for at in nodes if graph.computes(at)]
    on_data = (at for at in nodes if not graph.data.isdisjoint(graph.nodes[at].outputs))
    moving = [] if computing else [at for at in on_data if not _is_idle(graph, at)]
    involved = computing[::-1] or [*moving[::-1], *_around(graph, tensor, readers)]
    if chosen is not None:
        involved = [chosen, *involved]
    if not involved:
        return Place("the output", (), "nothing")
    first = graph.nodes[involved[0]]
    others = [
        graph.nodes[at].lines[:1] for at in sorted(involved[1:], key=lambda at: at not in computing[:1])
    ]
    lines = [
        *first.lines[:1],
        *([first.built] if first.built else []),
        *(line for one in others for line in one),
    ]
    names = [graph.nodes[at].op for at in computing or moving]
    ops = ", ".join(names if len(names) <= 6 else [*names[:3], "...", *names[-2:]]) or "nothing"
    shown = tuple(dict.fromkeys([*lines, *first.lines[1:2]]))[:_MOST_LINES]
    return Place(first.path or first.op, shown, ops, None if first.lines else first.args.get("name"))


def _around(graph: Graph, tensor: int, readers: Sequence[int]) -> list[int]:
    using = graph.after([tensor], sorted(set(readers)) or graph.readers.get(tensor, ()))
    making = [graph.producer[tensor]] if tensor in graph.producer else []
    return [*[at for at in using if not _is_idle(graph, at)][:1], *making]


def _is_idle(graph: Graph, at: int) -> bool:
    """As an inactive dropout is."""
    output = graph.nodes[at].outputs[0]
    return (source := graph.viewed(output)) is not None and np.array_equal(
        graph.values[source], graph.values[output]
    )


def where_in(expected: Array, actual: Array) -> str | None:
    """The part of the tensor that holds the error, if the rest agrees."""
    if expected.shape != actual.shape:
        return f"the shape is {actual.shape} for {expected.shape}"
    if expected.size < 2:
        return None
    wrong = _errors(expected, actual) > 0
    if not wrong.any():
        return None
    found = []
    for axis, size in enumerate(wrong.shape):
        hit = np.flatnonzero(np.moveaxis(wrong, axis, 0).reshape(size, -1).any(axis=1))
        if len(hit) == 1 < size:
            found.append(f"index {hit[0]} of axis {axis}")
        elif len(hit) < size and hit[-1] - hit[0] + 1 == len(hit):
            found.append(f"indices {hit[0]} to {hit[-1]} of axis {axis}")
        elif len(hit) <= min(4, size // 2):
            found.append(f"indices {', '.join(map(str, hit))} of axis {axis}")
    words = " and ".join(found) or _borders(wrong)
    return f"only at {words}, in the reference's shape {expected.shape}" if words else None


def map_of(quantity: str, expected: Array, actual: Array) -> ErrorMap | None:
    if expected.shape != actual.shape or expected.size < 2:
        return None
    error = _errors(expected, actual)
    if not (peak := error.max()):
        return None
    error /= peak

    def others(*axes: int) -> tuple[int, ...]:
        return tuple(axis for axis in range(error.ndim) if axis not in axes)

    long = [axis for axis, size in enumerate(error.shape) if size > 1]
    axes = sorted(sorted(long, key=lambda axis: error.mean(others(axis)).std())[-2:])
    cells = np.atleast_2d(error.max(others(*axes))) * peak
    for axis, (size, most) in enumerate(zip(cells.shape, _MOST_CELLS, strict=True)):
        count = min(size, most)
        cells = np.maximum.reduceat(cells, np.arange(count) * size // count, axis)
    return ErrorMap(
        quantity=quantity,
        shape=expected.shape,
        axes=tuple(axes),
        cells=tuple(map(tuple, np.where(cells < _NOT_FINITE, cells, np.inf).tolist())),
        typical=norm(expected) / expected.size**0.5,
    )


def _errors(expected: Array, actual: Array) -> Array:
    """Absolute, and zero where they are negligible beside the largest."""
    with np.errstate(all="ignore"):
        error: Array = np.nan_to_num(
            np.abs(actual.astype(np.promote_types(actual.dtype, float)) - expected), nan=0.0
        )
    error[np.isnan(actual) != np.isnan(expected)] = _NOT_FINITE
    error[error <= 1e-5 * error.max()] = 0
    return error


def _borders(wrong: Array) -> str:
    pairs = [axes for axes in combinations(range(1, wrong.ndim), 2) if axes[1] == axes[0] + 1]
    for width in (1, 2, 3):
        for axes in pairs:
            inner = wrong[
                tuple(slice(width, -width) if a in axes else slice(None) for a in range(wrong.ndim))
            ]
            if inner.size and not inner.any():
                return f"the borders of axes {axes[0]} and {axes[1]}"
    return ""
