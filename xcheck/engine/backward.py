"""The sides' own backward passes, which have the last word on gradients.

A tape holds the ops. It does not hold a module's hooks or what a compiler makes of the backward pass, and its
float64 twin forgives a gradient that only float32 loses.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Literal, TypeAlias

import numpy as np

from xcheck.engine.judge import FLIP_CREDIT
from xcheck.engine.links import Link
from xcheck.engine.measure import FAULT_SCORE, distance, norm, ratio
from xcheck.engine.pair import Pair
from xcheck.engine.probes import LOUD
from xcheck.engine.runs import Run, both
from xcheck.engine.segments import Segment
from xcheck.engine.trials import Trials, cotangent_for
from xcheck.tape.data import Array, Failure, is_inexact
from xcheck.tape.protocol import Backward, Gradients, Replay

_ALIKE = 1e-4
"""Two float32 gradients of a whole model that lie this close need no second look."""
_SMALL_SHARE = 1e-3
"""A gradient that is truly zero is all rounding, so none counts as smaller than this share of the largest."""
_JITTER = 1e-6

_Kind: TypeAlias = Literal["not finite", "not the tape's", "not the twin's", "not the baseline's"]
Named: TypeAlias = Mapping[str, Array]


@dataclass(frozen=True)
class Departure:
    """One side's own gradient is not what the segments were judged on."""

    kind: _Kind
    side: int
    names: Sequence[str]
    """The reference's weights, or `Trials.input_names`, in the order of their use."""
    error: float | None = None
    rounding: float | None = None


class OwnBackward:
    def __init__(self, pair: Pair, inputs: Sequence[Link], outputs: Sequence[Link]) -> None:
        self.pair, self.runs = pair, (pair.reference, pair.port)
        values = pair.reference.graph.values
        self._outputs = [
            link
            for link in outputs
            if is_inexact(values[link.reference])
            and pair.port.graph.values[link.port].shape == link.layout.port
        ]
        self._inputs = tuple(link for link in inputs if link.reference in pair.reference.graph.signals)

    @cached_property
    def trials(self) -> Trials:
        """Of the models as a whole, for the names and the layout of their gradients."""
        theirs, ours = (run.graph.cone(self._ends(side)).nodes for side, run in enumerate(self.runs))
        return Trials(self.pair, Segment(self._outputs[0], self._inputs, theirs, ours, True, frozenset()))

    @cached_property
    def results(self) -> tuple[Gradients, Gradients] | None:
        """None where there is no such pass to compare."""
        if not (self.pair.has_gradients and self._outputs and all(run.has_own_call for run in self.runs)):
            return None
        if not (self._inputs or self.trials.shared_parameters[0]):
            return None
        theirs, ours = both(partial(self._own, 0), partial(self._own, 1), at_once=self.pair.port.is_remote)
        return (theirs, ours) if theirs and ours else None

    @property
    def failures(self) -> list[Failure | None]:
        return [result.failure for result in self.results or ()]

    @property
    def overrules_tapes(self) -> bool:
        """The own gradients agree, and a tape's are not its side's."""
        if not self._named or _apart(self._named[0], self._named[1], _ALIKE):
            return False
        live = (side for side, run in enumerate(self.runs) if not run.is_stored)
        return any(_apart(self._of_tape(side), self._named[side], 100 * _ALIKE) for side in live)

    def departure(self, *, has_ties: bool) -> Departure | None:
        if not self._named or not (apart := _apart(self._named[0], self._named[1], _ALIKE)):
            return None
        lost = [{name for name in apart if not np.isfinite(named[name]).all()} for named in self._named]
        for side in (1, 0):
            if names := [name for name in apart if name in lost[side] - lost[1 - side]]:
                return Departure("not finite", side, names)
        errors = {name: error for name, error in apart.items() if name not in lost[0]}
        found = (self._off_tape(side, errors, wide=False) for side in (1, 0))
        far = {name: error for name, error in errors.items() if error > FLIP_CREDIT}
        unstable = (self._off_tape(side, far, wide=True) for side in (1, 0))
        if departure := next(filter(None, chain(found, unstable)), None):
            return departure
        if not far or not self.pair.reference.is_stored or has_ties:
            return None
        # A baseline cannot be run again, to see what it was that changed its gradient.
        return self._beyond_kinks(Departure("not the baseline's", 1, list(far), max(far.values())))

    def _off_tape(self, side: int, errors: Mapping[str, float], *, wide: bool) -> Departure | None:
        """The part of the sides' distance that is the side's own distance from its tape."""
        if not errors or self.runs[side].is_stored:
            return None
        own = _apart(self._of_tape(side, wide=wide), self._named[side], _ALIKE)
        if not (names := [name for name in errors if own.get(name, 0) > errors[name] / 4]):
            return None
        kind: _Kind = "not the twin's" if wide else "not the tape's"
        return self._beyond_kinks(Departure(kind, side, names, max(own[name] for name in names)), wide=wide)

    def _beyond_kinks(self, found: Departure, *, wide: bool = False) -> Departure | None:
        """Moving the weights a little both ways flips every kink that rounding could have flipped."""
        still, *moved = (self._of_tape(found.side, sign * _JITTER, wide=wide) for sign in (0, 1, -1))
        noise = max(
            _ALIKE, *(_apart(still, other, 0).get(name, 0) for other in moved for name in found.names)
        )
        return replace(found, rounding=noise) if (found.error or 0) > 2 * FAULT_SCORE * noise else None

    @cached_property
    def _named(self) -> list[Named]:
        if not self.results or not all(result.values for result in self.results):
            return []
        return [self.trials.named(result.values, side) for side, result in enumerate(self.results)]

    def _own(self, side: int) -> Gradients | None:
        inputs = [(link.reference, link.port)[side] for link in self._inputs]
        cotangents = zip(self._ends(side), self._cotangents(side), strict=True)
        return own_gradients(self.runs[side], cotangents, inputs, self.trials.shared_parameters[side])

    def _of_tape(self, side: int, jitter: float = 0.0, *, wide: bool = False) -> Named:
        graph, draw = self.runs[side].graph, np.random.default_rng(0).uniform
        weights = map(graph.tape.weights.__getitem__, self.trials.shared_parameters[side])
        wrt = (*((link.reference, link.port)[side] for link in self._inputs), *weights)
        feeds = {
            t: graph.values[t] * (1 + jitter * draw(-1, 1, graph.values[t].shape)) for t in wrt if jitter
        }
        nodes, cotangents = self.trials.segment.nodes[side], self._cotangents(side)
        result = self.runs[side].replay(Replay(nodes, feeds, self._ends(side), wide, False, cotangents, wrt))
        return {} if result.gradients is None else self.trials.named(result.gradients, side)

    def _ends(self, side: int) -> tuple[int, ...]:
        return tuple((link.reference, link.port)[side] for link in self._outputs)

    def _cotangents(self, side: int) -> tuple[Array, ...]:
        reference = self.pair.reference
        drawn = (
            own_cotangent(self.runs, link.reference, is_stored=reference.is_stored) for link in self._outputs
        )
        pairs = zip(self._outputs, drawn, strict=True)
        return tuple(np.asarray(link.layout.to_port(x) if side else x) for link, x in pairs)


def own_cotangent(runs: Sequence[Run], output: int, *, is_stored: bool) -> Array:
    """For the first run's output. It is loud, to show a hook that clips, unless 16 bits would overflow."""
    graph, judges = runs[0].graph, runs[:1] if is_stored else runs
    scale = 1 if any(run.graph.tape.narrow for run in judges) else LOUD
    return scale * cotangent_for(graph.values[output], is_stored=is_stored, seed=graph.ends.index(output))


def own_gradients(
    run: Run, cotangents: Iterable[tuple[int, Array]], inputs: Iterable[int], weights: Iterable[str]
) -> Gradients | None:
    """Outputs and inputs are tensors of the run's tape."""
    tape, summed = run.graph.tape, dict[str, Array]()
    output_names, input_names = ({t: name for name, t in x.items()} for x in (tape.outputs, tape.inputs))
    for tensor, cotangent in cotangents:
        summed[output_names[tensor]] = summed.get(output_names[tensor], 0) + cotangent
    asked = Backward(summed, tuple(input_names[tensor] for tensor in inputs), tuple(weights))
    return run.side.backward(run.inputs, run.given, asked)


def _apart(expected: Named, actual: Named, allowed: float) -> dict[str, float]:
    """The relative distance of each gradient that is further off than allowed."""
    sizes = {name: max(norm(value), norm(actual[name])) for name, value in expected.items() if name in actual}
    least = _SMALL_SHARE * max(sizes.values(), default=0.0)
    errors = {name: ratio(distance(expected[name], actual[name]), max(sizes[name], least)) for name in sizes}
    return {name: error for name, error in errors.items() if error > allowed}
