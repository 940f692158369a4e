"""Running both steps side by side: the port starts each from the reference's weights, with its gradient."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np

from xcheck.engine.edges import Images
from xcheck.engine.runs import both
from xcheck.progress import counted
from xcheck.tape.data import Array
from xcheck.tape.protocol import Inputs
from xcheck.tape.training import FixedDraws, Trainer, Turn, Turned
from xcheck.training.bridge import Bridge
from xcheck.training.course import Course
from xcheck.training.ladder import Probe

Arrays = Mapping[str, Array]


@dataclass(frozen=True)
class Moment:
    """One side's step, in its own tensors."""

    before: Arrays
    given: Arrays
    """The gradients that its optimizer got, without the scale of a scaled loss, and without a penalty."""
    turned: Turned
    doubles: Mapping[str, str] = field(default_factory=dict)

    def changes(self) -> dict[str, Array]:
        after = self.turned.weights
        return folded(
            {name: after[name] - x for name, x in self.before.items() if name in after}, self.doubles
        )


@dataclass(frozen=True)
class Lockstep:
    trainers: tuple[Trainer, Trainer]
    bridge: Bridge
    course: Course
    images: Images
    own: Arrays
    """The port's weights, for those that have no source."""
    is_remote: bool
    scale: float = 1.0
    """The port's gradient is this many times the reference's, and is scaled back after the boundary."""
    drops_carried: bool = False
    gives: Literal["whole", "increments", "own"] = "whole"
    """What the port gets: the reference's gradient, its change since the last step, or nothing."""
    doubles: Mapping[str, str] = field(default_factory=dict)
    """Each of the port's redundant biases that learns, with the one that it is added to."""
    penalties: tuple[Mapping[str, float], Mapping[str, float]] = ({}, {})
    """For each side, the L2 decay that it has in its loss, and the other side in its optimizer."""
    draws: tuple[FixedDraws | None, FixedDraws | None] = None, None
    jitter: float = 0.0
    """The port's gradient is this share too large and too small in turn, to show what rounding could do."""

    def begin(self, start: Arrays) -> dict[str, Array]:
        """Returns the port's weights."""
        moved = self.bridge.values(start)
        first, second = self.trainers
        both(partial(first.begin, start), partial(second.begin, moved), at_once=self.is_remote)
        return {**self.own, **moved}

    def steps(self, count: int, probe: Probe | None = None) -> Iterator[tuple[Moment, Moment]]:
        """It ends after a step that raised. Only two steps are held at a time."""
        start = {**self.bridge.start, **(probe.weights(0) if probe else {})}
        held: Arrays = self.begin(start)
        last: Arrays = {}
        theirs = self._lead(0, start, probe) if count else None
        for step in counted(range(count), "probing the optimizers" if probe else "training", count):
            assert theirs
            goes_on = step + 1 < count and not theirs.turned.failure
            following, ours = both(
                partial(self._lead, step + 1, theirs.turned.weights, probe) if goes_on else lambda: None,
                partial(self._follow, step, theirs, held, last),
                at_once=self.is_remote,
            )
            yield theirs, ours
            if not following or ours.turned.failure:
                return
            theirs, held, last = following, ours.turned.weights, ours.given

    def _lead(self, step: int, held: Arrays, probe: Probe | None) -> Moment:
        given = self.bridge.consistent(probe.gradients(step)) if probe else {}
        written = probe.weights(step) if probe and probe.resets else {}
        before, penalty = {**held, **written}, self.penalties[0]
        passed = _penalised(given, before, penalty)
        turned = self.trainers[0].turn(
            Turn(self._batch(step), written, passed, self.drops_carried, True, self.draws[0])
        )
        turned = replace(turned, gradients=_penalised(turned.gradients, before, penalty, -1))
        return Moment(held if turned.ignored_writes else before, _passed(turned, given), turned)

    def _follow(self, step: int, theirs: Moment, held: Arrays, last: Arrays) -> Moment:
        written, penalty = self.bridge.values(theirs.before), self.penalties[1]
        given = {} if self.gives == "own" else self.bridge.gradients(theirs.given)
        given |= {spare: given[name] for spare, name in self.doubles.items() if name in given}
        passed = _penalised(given, written, penalty)
        if self.gives == "increments":
            passed = {name: value - last.get(name, 0) for name, value in given.items()}
        passed = _scaled(passed, self.scale * (1 + self.jitter * (-1) ** step))
        batch = self.images.for_port(self._batch(step))
        turned = self.trainers[1].turn(Turn(batch, written, passed, self.drops_carried, True, self.draws[1]))
        turned = replace(
            turned, gradients=_penalised(_scaled(turned.gradients, 1 / self.scale), written, penalty, -1)
        )
        before = held if turned.ignored_writes else {**held, **written}
        return Moment(before, _passed(turned, given), turned, self.doubles)

    def _batch(self, step: int) -> Inputs:
        """A probe may be longer than the course."""
        return self.course.batch(step % self.course.steps)


def folded(arrays: Arrays, doubles: Mapping[str, str]) -> dict[str, Array]:
    """Each redundant bias added to the other."""
    sums = {name: arrays[name] + arrays[spare] for spare, name in doubles.items()}
    return {name: sums.get(name, value) for name, value in arrays.items() if name not in doubles}


def _scaled(gradients: Arrays, factor: float) -> Arrays:
    return gradients if factor == 1 else {name: x * np.float32(factor) for name, x in gradients.items()}


def _penalised(gradients: Arrays, weights: Arrays, penalty: Mapping[str, float], sign: int = 1) -> Arrays:
    return {n: x + sign * penalty[n] * weights[n] if n in penalty else x for n, x in gradients.items()}


def _passed(turned: Turned, given: Arrays) -> Arrays:
    return {name: given.get(name, own) for name, own in turned.gradients.items()}
