"""A recording as a side. It answers what was measured, and says so when it is asked anything else."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import numpy as np

from xcheck.baselines.data import Kept, Measured, Recording, activations_read, mark, pinned
from xcheck.engine.graph import Graph
from xcheck.engine.measure import relative
from xcheck.engine.sketches import SUMS, spread
from xcheck.errors import XcheckError
from xcheck.tape.data import Array, Tape, Weight, is_float, is_inexact
from xcheck.tape.precision import Precision
from xcheck.tape.protocol import About, Backward, Gradients, Inputs, Replay, Replayed

_UNKNOWN = "a baseline cannot be run on other values"
_SAME_PROBE = 1e-7
_GROWTH = 16
"""How much a segment may amplify the rounding of the measured ones that it joins."""


class Replaying:
    def __init__(self, kept: Kept) -> None:
        self._kept, self._graph = kept, Graph(pinned(kept.tape))
        self._measured = {(each.output, each.inputs): each for each in kept.segments}
        self._local = np.zeros(len(kept.tape.nodes))
        """For each node, the rounding of the shortest measured segment that holds it."""
        cones = [(self._graph.cone([each.output], each.inputs).nodes, each) for each in kept.segments]
        for nodes, each in sorted(cones, key=lambda entry: -len(entry[0])):
            self._local[list(nodes)] = each.rounding

    def replay(self, replays: Sequence[Replay]) -> list[Replayed]:
        return list(map(self._replay, replays))

    def impose(self, values: Mapping[int, Array]) -> Tape:
        raise XcheckError(_UNKNOWN)

    def _replay(self, replay: Replay) -> Replayed:
        graph, changed = self._graph, self._changed(replay)
        if replay.wide and not replay.wrt and (average := self._average(replay, changed)) is not None:
            return Replayed((average,))
        known = {**changed, **(self._kept.optimised if replay.optimised else {})}
        values = [known.get(tensor, graph.values[tensor]) for tensor in replay.outputs]
        made = (tensor for at in replay.nodes for tensor in graph.nodes[at].outputs)
        rounds = replay.unrounded and not changed and any(tensor in graph.tape.narrow for tensor in made)
        if rounds or any(value is None for value in values):
            return self._probed(replay) or Replayed(error=_UNKNOWN)
        found = tuple(x.astype(float) if replay.wide and is_float(x) else x for x in values if x is not None)
        if changed:
            return Replayed(found)
        inputs = activations_read(graph, replay.nodes, replay.feeds)
        measured = [self._measured.get((tensor, inputs)) for tensor in replay.outputs]
        joined = _GROWTH * float(self._local[list(replay.nodes)].max(initial=0))
        rounding = tuple(
            each.rounding if each else min(float(self._kept.rounding[tensor]), joined)
            for tensor, each in zip(replay.outputs, measured, strict=True)
        )
        gradients = self._gradients(replay, measured[0]) if replay.wrt and measured[0] else None
        return Replayed(found, gradients, all(each and each.exact for each in measured), rounding=rounding)

    def _probed(self, replay: Replay) -> Replayed | None:
        graph, output = self._graph, replay.outputs[0]
        measured = self._measured.get((output, activations_read(graph, replay.nodes, replay.feeds)))
        if not measured or replay.outputs[1:] or replay.unrounded or not len(measured.probes):
            return None
        asked = mark(graph, replay.feeds)
        for row in (row for row in measured.probes if relative(asked, row[:SUMS]) < _SAME_PROBE):
            result = spread(row[SUMS:-1], graph.values[output].shape)
            return Replayed((result,), exact=measured.exact, is_sketch=True, rounding=(float(row[-1]),))
        return None

    def _changed(self, replay: Replay) -> dict[int, Array | None]:
        """The tensors that the feeds change; None where only the framework could say how."""
        graph = self._graph
        changed: dict[int, Array | None] = {
            tensor: value
            for tensor, value in replay.feeds.items()
            if value is not graph.values[tensor] and not np.array_equal(value, graph.values[tensor])
        }
        for node in (graph.nodes[at] for at in graph.after(changed, replay.nodes)):
            touched = [tensor for tensor in node.inputs if tensor in changed]
            for tensor in (tensor for tensor in node.outputs if touched and tensor not in replay.feeds):
                move, changed[tensor] = self._kept.moves.get(tensor), None
                if move and set(touched) <= set(move.sources):
                    given = [x for t in move.sources if (x := changed.get(t, graph.values[t])) is not None]
                    changed[tensor] = move.apply(given) if len(given) == len(move.sources) else None
        return changed

    def _average(self, replay: Replay, changed: Mapping[int, Array | None]) -> Array | None:
        if len(replay.outputs) != 1 or replay.outputs[0] not in self._kept.averages:
            return None
        old, twins = self._kept.averages[replay.outputs[0]]
        fed = changed.keys() & replay.feeds.keys()
        levels = (at for at in (1, 2) if fed == {old} and np.all(replay.feeds[old] == at - 1))
        return next((twins[at, ...] for at in levels), None) if fed else twins[0, ...]

    def _gradients(self, replay: Replay, measured: Measured) -> tuple[Array, ...] | None:
        graph = self._graph
        is_attached = replay.attached and any(graph.nodes[at].kind == "detach" for at in replay.nodes)
        if is_attached or not set(replay.wrt) <= set(measured.wrt):
            return None
        sums = dict(zip(measured.wrt, measured.sketches[:, int(replay.wide)], strict=True))
        return tuple(spread(sums[tensor], graph.values[tensor].shape) for tensor in replay.wrt)


class Stored(Replaying):
    """It has one run, whatever inputs and weights it is given."""

    def __init__(self, recording: Recording, *, is_pinned: bool) -> None:
        """With `is_pinned` its random draws count as constants, since the other side is given them."""
        super().__init__(recording.kept)
        self._recording = recording
        self._tape = self._graph.tape if is_pinned else recording.kept.tape

    def about(self) -> About:
        return replace(self._recording.about, stored=True)

    def weights(self) -> dict[str, Weight]:
        return dict(self._recording.weights)

    def run(self, inputs: Inputs, weights: Mapping[str, Array]) -> dict[str, Array]:
        tape = self._tape
        return {name: self._recording.untouched.get(name, tape.values[t]) for name, t in tape.outputs.items()}

    def backward(self, inputs: Inputs, weights: Mapping[str, Array], asked: Backward) -> Gradients | None:
        """It was taken for all the outputs at once."""
        tape, kept = self._tape, self._recording.backward
        wrt = [*map(tape.inputs.__getitem__, asked.inputs), *map(tape.weights.__getitem__, asked.weights)]
        every = {tensor for tensor in tape.outputs.values() if is_inexact(tape.values[tensor])}
        if {tape.outputs[name] for name in asked.cotangents} != every or not kept.keys() >= set(wrt):
            return None
        return Gradients(tuple(spread(kept[tensor], tape.values[tensor].shape) for tensor in wrt))

    def record(self, inputs: Inputs, weights: Mapping[str, Array]) -> Tape:
        return self._tape

    def use(self, precision: Precision) -> None:
        raise XcheckError("a baseline has only the precision in which it was recorded")

    def export(self, weights: Mapping[str, Array], path: Path) -> NoReturn:
        raise XcheckError("a baseline is no model, and has no checkpoint")
