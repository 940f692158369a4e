"""Following a weight's elements to the op that uses them."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, islice

import numpy as np

from xcheck.engine.layout import Layout, layouts
from xcheck.engine.runs import Run
from xcheck.tape.data import Array, is_inexact
from xcheck.tape.protocol import Replay
from xcheck.weights.elements import Places, Strided, indices, rearranged

_NOWHERE = -1
_LARGE = 1 << 14


class Positions:
    """Numbers every element of a side's weights, one weight after the other."""

    def __init__(self, run: Run) -> None:
        self._run, self._graph = run, run.graph
        self._names = list(run.own)
        self._starts = [0, *accumulate(weight.value.size for weight in run.own.values())]
        self.starts = dict(zip(self._names, self._starts, strict=False))
        self._traced: dict[int, Places | None] = {}
        self._keys: dict[int, object] = {}

    def of(self, tensor: int) -> Places | None:
        """For each element of a tensor made of weights alone, the weight's element that it stands for."""
        if name := self._graph.weight_names.get(tensor):
            return Strided.whole(self.starts[name], self._graph.values[tensor].shape)
        if tensor not in self._graph.weighted or tensor not in self._graph.producer:
            return None
        if tensor not in self._traced:
            self._traced[tensor] = self._trace(tensor)
        return self._traced[tensor]

    def carriers(self, tensor: int) -> list[str]:
        """The weights whose elements `of` finds."""
        graph = self._graph
        if tensor not in graph.weighted or tensor not in graph.producer:
            return [graph.weight_names[tensor]] if tensor in graph.weight_names else []
        return list(dict.fromkeys(name for source in self._carried(tensor) for name in self.carriers(source)))

    def key(self, tensor: int) -> object:
        """Equal for tensors that are made from the same weights in the same way, as in a loop."""
        graph = self._graph
        if tensor not in self._keys:
            if (at := graph.producer.get(tensor)) is not None and tensor in graph.weighted:
                node = graph.nodes[at]
                how = node.op, repr({**node.args, "name": ""}), node.outputs.index(tensor)
                self._keys[tensor] = hash((how, graph.values[tensor].shape, *map(self.key, node.inputs)))
            else:
                self._keys[tensor] = graph.weight_names.get(tensor) or graph.values[tensor].tobytes()
        return self._keys[tensor]

    def by_weight(self, places: Places) -> Iterator[tuple[str, Array | None, Places]]:
        """Split into (a weight, which of the places lie in it unless all do, where they lie in it)."""
        if isinstance(places, Strided):
            owner = bisect_right(self._starts, places.start) - 1
            yield self._names[owner], None, replace(places, start=places.start - self._starts[owner])
            return
        flat = places.reshape(-1)
        owners = np.searchsorted(self._starts, flat, "right") - 1
        for found in np.flatnonzero(np.bincount(owners + 1)[1:]):
            which = np.flatnonzero(owners == found)
            yield (
                self._names[found],
                None if len(which) == len(flat) else which,
                flat[which] - self._starts[found],
            )

    def _carried(self, tensor: int) -> list[int]:
        """Scaling or standardising a weight leaves each of its elements in place."""
        graph = self._graph
        node = graph.nodes[graph.producer[tensor]]
        floats = [source for source in node.inputs if is_inexact(graph.values[source])]
        if node.kind == "move":
            return floats
        alike = (
            t for t in floats if graph.values[t].shape == graph.values[tensor].shape and self.carriers(t)
        )
        return [] if node.kind == "matmul" else list(islice(alike, 1))

    def _trace(self, tensor: int) -> Places | None:
        graph, sources = self._graph, self._carried(tensor)
        found = [self.of(source) for source in sources]
        if graph.nodes[at := graph.producer[tensor]].kind != "move":
            return found[0] if found else None
        if len(found) == 1 and found[0] is not None and (layout := self._layout(sources[0], tensor)):
            return rearranged(found[0], layout.to_port)
        feeds = {
            source: np.full(graph.values[source].shape, _NOWHERE, float)
            if places is None
            else indices(places)
            for source, places in zip(sources, found, strict=True)
        }
        result = self._run.replay(Replay((at,), feeds, (tensor,), wide=True, unrounded=True))
        return result.values[0].real.astype(np.int64) if result.values else None

    def _layout(self, source: int, tensor: int) -> Layout | None:
        """A large weight's own values show a transposition, without a replay, if they are varied enough."""
        before, after = self._graph.values[source], self._graph.values[tensor]
        for layout in layouts(before.shape, after.shape) if before.size >= _LARGE else ():
            here, there = layout.sample
            shown = before.flat[here]
            if len(np.unique(shown)) > 0.9 * len(shown) and np.array_equal(shown, after.flat[there]):
                return layout
        return None
