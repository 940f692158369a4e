"""Today's model with a baseline's weights and random draws, since no seed gives the same ones for long."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from xcheck.baselines.data import Recording, draws_of, pinned
from xcheck.tape.data import Array, Tape, Weight
from xcheck.tape.protocol import Backward, Gradients, Inputs, Side
from xcheck.tape.training import Trainer


class Restored:
    """A side in all else."""

    def __init__(
        self,
        side: Side,
        recording: Recording,
        weights: Mapping[str, Array],
        constants: Callable[[Tape], dict[int, Array]],
    ) -> None:
        """`constants` gives the stored values of those that were drawn."""
        self._side, self._stored, self._weights = side, recording.kept.tape, weights
        self._drawn: Tape | None = None
        self._constants = constants

    def record(self, inputs: Inputs, weights: Mapping[str, Array]) -> Tape:
        tape = self._side.record(inputs, {**self._weights, **weights})
        restored = with_draws(self._side, tape, self._stored)
        self._drawn = None if restored is tape else pinned(restored)
        if constants := self._constants(tape):
            self._drawn = replace(self._drawn or tape, values=self._side.impose(constants).values)
        return self._drawn or tape

    def run(self, inputs: Inputs, weights: Mapping[str, Array]) -> dict[str, Array]:
        """A plain call would draw other numbers, so the tape speaks for it."""
        if tape := self._drawn:
            return {name: tape.values[tensor] for name, tensor in tape.outputs.items()}
        return self._side.run(inputs, {**self._weights, **weights})

    def backward(self, inputs: Inputs, weights: Mapping[str, Array], asked: Backward) -> Gradients | None:
        return None if self._drawn else self._side.backward(inputs, {**self._weights, **weights}, asked)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._side, name)


def draws_alike(tape: Tape, stored: Tape) -> bool:
    kinds = [[(t.values[x].shape, t.values[x].dtype) for x in draws_of(t)] for t in (tape, stored)]
    return kinds[0] == kinds[1] and not tape.failure


def with_draws(replayer: Side | Trainer, tape: Tape, stored: Tape) -> Tape:
    """The replayer's last tape with the stored draws; itself, if it draws none or otherwise."""
    if not draws_of(tape) or not draws_alike(tape, stored):
        return tape
    drawn = {
        ours: stored.values[theirs] for ours, theirs in zip(draws_of(tape), draws_of(stored), strict=True)
    }
    return replace(tape, values=replayer.impose(drawn).values)


def namesakes(side: Side, recording: Recording) -> dict[str, str] | None:
    """The stored name of each of the side's weights, if it has the same ones."""
    found = _namesakes(side.weights(), recording.weights)
    if found is None:
        side.record(recording.inputs, {})  # A lazy model builds now.
        return _namesakes(side.weights(), recording.weights)
    return found


def _namesakes(ours: Mapping[str, Weight], theirs: Mapping[str, Weight]) -> dict[str, str] | None:
    """Keras numbers its layers by how many the process has made, so those go by their order."""
    found = dict(zip(ours, ours if ours.keys() == theirs.keys() else theirs, strict=False))
    is_alike = len(ours) == len(theirs) and all(
        _unnumbered(name) == _unnumbered(old) and ours[name].value.shape == theirs[old].value.shape
        for name, old in found.items()
    )
    return found if is_alike else None


def _unnumbered(name: str) -> str:
    return re.sub(r"_\d+\b", "", name)
