"""A side without the 16-bit casts that its own code makes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from xcheck.errors import XcheckError
from xcheck.tape.data import Array, Tape, Weight, is_float
from xcheck.tape.precision import Precision
from xcheck.tape.protocol import About, Backward, Exported, Inputs, Replay, Replayed, Side
from xcheck.tape.trees import input_arrays


class Unrounded:
    """No framework can leave such a cast out, so float32 results are those of the float64 twin, rounded."""

    def __init__(self, side: Side) -> None:
        self.side = side
        self._sources: dict[int, Array] = {}
        """Inputs and weights, as they were given."""
        self._tape = Tape((), (), {}, {}, {}, {})

    def about(self) -> About:
        return self.side.about()

    def weights(self) -> dict[str, Weight]:
        return self.side.weights()

    def use(self, precision: Precision) -> None:
        self.side.use(precision)

    def export(self, weights: Mapping[str, Array], path: Path) -> Exported:
        return self.side.export(weights, path)

    def run(self, inputs: Inputs, weights: Mapping[str, Array]) -> dict[str, Array]:
        """Of the last recording, which the engine has made with the same arguments."""
        return {name: self._tape.values[tensor] for name, tensor in self._tape.outputs.items()}

    def backward(self, inputs: Inputs, weights: Mapping[str, Array], asked: Backward) -> None:
        return None

    def record(self, inputs: Inputs, weights: Mapping[str, Array]) -> Tape:
        tape = self.side.record(inputs, weights)
        given = [(tape.inputs.get(name), x) for name, x in input_arrays(inputs).items()]
        given += [(tape.weights.get(name), x) for name, x in weights.items()]
        self._sources = {t: x.astype(np.float32) for t, x in given if t is not None and t in tape.narrow}
        return self._recompute(tape)

    def impose(self, values: Mapping[int, Array]) -> Tape:
        return self._recompute(self.side.impose(values))

    def replay(self, replays: Sequence[Replay]) -> list[Replayed]:
        results = self.side.replay([self._widened(replay) for replay in replays])
        return [
            result if asked.wide else _in_float32(result)
            for asked, result in zip(replays, results, strict=True)
        ]

    def _widened(self, replay: Replay) -> Replay:
        nodes = [self._tape.nodes[at] for at in replay.nodes]
        read = {*replay.outputs, *replay.wrt, *(tensor for node in nodes for tensor in node.inputs)}
        read -= {tensor for node in nodes for tensor in node.outputs}
        feeds = {tensor: self._tape.values[tensor] for tensor in read} | dict(replay.feeds)
        return replace(replay, feeds=feeds, wide=True, unrounded=True, optimised=False)

    def _recompute(self, tape: Tape) -> Tape:
        made = tuple(tensor for node in tape.nodes for tensor in node.outputs)
        whole = Replay(tuple(range(len(tape.nodes))), self._sources, made, wide=True, unrounded=True)
        [result] = self.side.replay([whole])
        if result.error:
            raise XcheckError(f"a model cannot be run without its 16-bit casts: {result.error}")
        known = self._sources | dict(zip(made, result.values, strict=True))
        values = (known[t].astype(old.dtype) if t in known else old for t, old in enumerate(tape.values))
        self._tape = replace(tape, values=tuple(values), narrow={})
        return self._tape


def _in_float32(result: Replayed) -> Replayed:
    def narrowed(arrays: Sequence[Array]) -> tuple[Array, ...]:
        with np.errstate(over="ignore"):
            return tuple(x.astype(np.float32) if is_float(x) else x for x in arrays)

    return replace(
        result, values=narrowed(result.values), gradients=result.gradients and narrowed(result.gradients)
    )
