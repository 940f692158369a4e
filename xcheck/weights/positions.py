"""Following a weight's elements to the op that uses them."""

from collections.abc import Iterator
from itertools import accumulate, islice

import numpy as np

from xcheck.engine.runs import Run
from xcheck.tape.data import Array, is_float
from xcheck.tape.protocol import Replay

NOWHERE = -1


class Positions:
    """Numbers every element of a side's weights, one weight after the other."""

    def __init__(self, run: Run) -> None:
        self._run, self._graph = run, run.graph
        self.names = list(run.own)
        self._starts = [0, *accumulate(weight.value.size for weight in run.own.values())]
        self._start_of = dict(zip(self.names, self._starts, strict=False))
        self._dtype = np.int32 if self._starts[-1] < 2**31 else np.int64
        self._traced: dict[int, Array | None] = {}
        self._keys: dict[int, object] = {}

    def whole(self, name: str) -> Array:
        value, start = self._run.own[name].value, self._start_of[name]
        return np.arange(start, start + value.size, dtype=self._dtype).reshape(value.shape)

    def of(self, tensor: int) -> Array | None:
        """For each element of a tensor made of weights alone, the weight's element that it stands for."""
        if name := self._graph.weight_names.get(tensor):
            return self.whole(name)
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
                how = node.op, node.outputs.index(tensor), graph.values[tensor].shape
                sample = graph.values[tensor].flat[:: 1 + graph.values[tensor].size // 16].tobytes()
                self._keys[tensor] = hash((how, sample, *map(self.key, node.inputs)))
            else:
                self._keys[tensor] = graph.weight_names.get(tensor)
        return self._keys[tensor]

    def by_weight(self, positions: Array) -> Iterator[tuple[str, Array | slice, Array]]:
        """Split flat positions into (weight, which of them, their places within that weight)."""
        first, last = np.searchsorted(self._starts, [positions.min(), positions.max()], "right") - 1
        if first == last:
            if first != NOWHERE:
                yield self.names[first], slice(None), positions - self._starts[first]
            return
        owners = np.searchsorted(self._starts, positions, "right") - 1
        for owner in np.unique(owners[owners != NOWHERE]):
            which = np.flatnonzero(owners == owner)
            yield self.names[owner], which, positions[which] - self._starts[owner]

    def _carried(self, tensor: int) -> list[int]:
        """Scaling or standardising a weight leaves each of its elements in place."""
        graph = self._graph
        node = graph.nodes[graph.producer[tensor]]
        floats = [source for source in node.inputs if is_float(graph.values[source])]
        if node.kind == "move":
            return floats
        alike = (
            t for t in floats if graph.values[t].shape == graph.values[tensor].shape and self.carriers(t)
        )
        return [] if node.kind == "matmul" else list(islice(alike, 1))

    def _trace(self, tensor: int) -> Array | None:
        graph, sources = self._graph, self._carried(tensor)
        if graph.nodes[at := graph.producer[tensor]].kind != "move":
            return self.of(sources[0]) if sources else None
        feeds = {}
        for source in sources:
            found = self.of(source)
            feeds[source] = (
                np.full(graph.values[source].shape, float(NOWHERE)) if found is None else found.astype(float)
            )
        result = self._run.replay(Replay((at,), feeds, (tensor,), wide=True, unrounded=True))
        return result.values[0].astype(self._dtype) if result.values else None
