"""Two recorded sides, and what ties their weights together."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from xcheck.engine.measure import is_broken
from xcheck.engine.runs import Run, both
from xcheck.tape.data import Array, is_inexact
from xcheck.tape.protocol import Replay, Replayed
from xcheck.weights.mapping import WeightMap
from xcheck.weights.uses import Uses


class Pair:
    def __init__(self, reference: Run, port: Run, weights: WeightMap) -> None:
        self.reference, self.port, self.map = reference, port, weights
        self._same: dict[str, bool] = {}

    @cached_property
    def uses(self) -> tuple[Uses, Uses]:
        return Uses(self.reference), Uses(self.port)

    @property
    def has_gradients(self) -> bool:
        return self.reference.about.gradients and self.port.about.gradients

    def is_double(self, ends: tuple[int, int]) -> bool:
        """Whether these two tensors are held to float64.

        The reference's must come from float64 alone. The port's must be float64, or its outputs.
        """
        reference, port = self.reference.graph, self.port.graph
        if ends[0] in reference.singles or self.reference.is_stored:
            return False
        own = [port.values[ends[1]]], [port.values[t] for t in port.ends]
        return any({x.real.itemsize for x in values if is_inexact(x)} == {8} for values in own)

    @cached_property
    def has_missing_values(self) -> bool:
        """The inputs hold NaN or infinity, so a tensor may too without any fault."""
        graph = self.reference.graph
        return any(is_broken(graph.values[tensor]) for tensor in graph.tape.inputs.values())

    @property
    def is_upgrade(self) -> bool:
        """A baseline, or another version, against today's version of its own framework."""
        old, new = self.reference.about, self.port.about
        return old.framework == new.framework and (old.stored or old.version != new.version)

    def mapped(self, name: str) -> Array:
        """What the reference's weights make of one of the port's."""
        return self.map.value(name, self.reference.weight).astype(self.port.own[name].value.dtype, copy=False)

    def is_same(self, name: str) -> bool:
        """Whether the port's weight holds the reference's values."""
        if name not in self._same:
            self._same[name] = name in self.map.targets and (
                name in self.port.given or _is_close(self.port.weight(name), self.mapped(name))
            )
        return self._same[name]

    def replay(
        self, reference: Mapping[object, Replay], port: Sequence[Replay]
    ) -> tuple[list[Replayed], list[Replayed]]:
        """The reference's replays come with keys, under which its run may keep them."""

        return both(
            lambda: self.reference.remembered(reference),
            lambda: self.port.side.replay(port),
            at_once=self.port.is_remote,
        )


def _is_close(first: Array, second: Array) -> bool:
    """A converter may round the sum of two biases differently."""
    return np.array_equal(first, second) or (first.ndim == 1 and np.allclose(first, second, 2e-7, 0))
