"""Training against a baseline: a log answers for the reference's trainer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from xcheck.baselines.capturing import keep
from xcheck.baselines.data import Kept, Recording, Trained
from xcheck.baselines.restored import with_draws
from xcheck.baselines.stored import Replaying
from xcheck.engine.edges import Images
from xcheck.engine.measure import FAINT, is_broken, relative
from xcheck.engine.pair import Pair
from xcheck.engine.runs import Run
from xcheck.engine.sketches import sketch
from xcheck.engine.tally import Tally
from xcheck.errors import Raised, XcheckError
from xcheck.tape.data import Array, Failure, Tape
from xcheck.tape.protocol import Inputs, Replay, Replayed
from xcheck.tape.training import LOSS, StepTape, Trainer, Turn, Turned
from xcheck.training.checking import compare_steps
from xcheck.training.course import Course
from xcheck.training.ladder import Ladder
from xcheck.training.taped import Taped

_LOG_BYTES, _LEAST_STEPS = 1 << 22, 3
_RANDOM_STEPS = 2
"""Each step that draws needs its own tape."""


def log_of(plain: Run, trainer: Trainer, course: Course) -> Trained:
    start = {name: plain.weight(name) for name in plain.own}
    affordable = _LOG_BYTES // (2 * sum(value.nbytes for value in start.values()) + 1)
    count = min(course.steps, max(affordable, _LEAST_STEPS))
    try:
        tapes = [_taped(plain, trainer, course, start, 0)]
        if count > 1 and any(node.kind in ("random", "dropout") for node in tapes[0][0].tape.nodes):
            count = _RANDOM_STEPS
            tapes.append(_taped(plain, trainer, course, start, 1))
        batches = tuple(map(course.batch, range(count)))
        trainer.begin(start)
        real = tuple(_checked(plain, trainer.turn(Turn(batch)), at) for at, batch in enumerate(batches))
        graded = {name for turned in real for name in turned.gradients}
        ladder = Ladder({name: value.shape for name, value in start.items() if name in graded}, count)
        made_up = [{**start, **ladder.weights()}, *map(ladder.gradients, range(ladder.steps))]
        probe = tuple(_probed(trainer, batches, made_up))
    finally:
        trainer.end()
    return Trained(
        batches, course.inputs, course.steps, tuple(tapes), real, probe, np.array([*map(_mark, made_up)])
    )


def compare_with_log(
    model: Tally, plain: Pair, recording: Recording, trainer: Trainer, images: Images
) -> list[Tally]:
    """`model` is what the comparison of the two models has to say."""
    trained = recording.trained
    assert trained
    course = trained.course
    live: Any = _Drawing(trainer, trained) if plain.is_upgrade else trainer
    model, steps = compare_steps(plain, (Logged(recording, trained), live), course, images, model)
    if course.steps < trained.steps:
        steps.not_compared.append(f"the steps after the first {course.steps}, which the baseline leaves out")
    return [model, steps]


class Logged:
    """The trainer of a baseline. Its weights tell which run is asked for."""

    def __init__(self, recording: Recording, trained: Trained) -> None:
        self._trained, self._start = trained, {name: w.value for name, w in recording.weights.items()}
        self._log: Sequence[Turned] = ()
        self._step = 0
        self._replaying = Replaying(trained.tapes[0][1])

    def begin(self, weights: Mapping[str, Array]) -> None:
        is_real = all(np.array_equal(value, self._start[name], True) for name, value in weights.items())
        self._step = 0
        self._log = (
            self._trained.real if is_real else self._trained.probe if self._is_made_up(weights, 0) else ()
        )

    def turn(self, turn: Turn) -> Turned:
        self._step += 1
        if self._step > len(self._log) or (
            turn.gradients and not self._is_made_up(turn.gradients, self._step)
        ):
            return Turned(failure=Failure("the baseline holds no such step"))
        return self._log[self._step - 1]

    def record(self, batch: Inputs, weights: Mapping[str, Array], scale: float) -> StepTape:
        if self._step >= len(self._trained.tapes):
            step = self._trained.tapes[0][0]
            return replace(step, tape=replace(step.tape, outputs={}))
        step, kept = self._trained.tapes[self._step]
        self._replaying = Replaying(kept)
        return step

    def end(self) -> None:
        self._log = ()

    def replay(self, replays: Sequence[Replay]) -> list[Replayed]:
        return self._replaying.replay(replays)

    def impose(self, values: Mapping[int, Array]) -> Tape:
        return self._replaying.impose(values)

    def _is_made_up(self, arrays: Mapping[str, Array], at: int) -> bool:
        """A later xcheck, or another NumPy, may make up other values than those of the log."""
        return relative(self._trained.made_up[at], _mark(arrays)) < FAINT


class _Drawing:
    """Today's trainer, whose recordings have the baseline's random draws."""

    def __init__(self, trainer: Trainer, trained: Trained) -> None:
        self._trainer, self._tapes = trainer, [step.tape for step, _ in trained.tapes]
        self._step, self._drawn = 0, set[int]()

    def begin(self, weights: Mapping[str, Array]) -> None:
        self._step = 0
        self._trainer.begin(weights)

    def turn(self, turn: Turn) -> Turned:
        self._step += 1
        return self._trainer.turn(turn)

    def record(self, batch: Inputs, weights: Mapping[str, Array], scale: float) -> StepTape:
        step = self._trainer.record(batch, weights, scale)
        tape = with_draws(self._trainer, step.tape, self._tapes[min(self._step, len(self._tapes) - 1)])
        self._drawn = {
            at for at, node in enumerate(tape.nodes) if node.kind == "random" and tape is not step.tape
        }
        return replace(step, tape=tape)

    def replay(self, replays: Sequence[Replay]) -> list[Replayed]:
        return self._trainer.replay(
            [replace(each, nodes=tuple(at for at in each.nodes if at not in self._drawn)) for each in replays]
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)


def _taped(
    plain: Run, trainer: Trainer, course: Course, start: Mapping[str, Array], step: int
) -> tuple[StepTape, Kept]:
    trainer.begin(start)
    for earlier in range(step):
        start = _checked(plain, trainer.turn(Turn(course.batch(earlier))), earlier).weights
    recorded = trainer.record(course.batch(step), start, 1.0)
    if recorded.tape.failure:
        raise Raised(f"the step of the {plain.name}", recorded.tape.failure)
    if LOSS not in recorded.tape.outputs:
        raise XcheckError(f"the step of the {plain.name} takes no gradient that can be followed")
    taped = Taped.of(plain, trainer, course.batch(step), course.inputs, recorded)
    kept = keep(taped.run, state=taped.state)
    return replace(recorded, tape=kept.tape), kept


def _checked(plain: Run, turned: Turned, step: int) -> Turned:
    who = f"step {step} of the {plain.name}"
    if turned.failure:
        raise Raised(who, turned.failure)
    if turned.loss is None:
        raise XcheckError(
            f"{who} returns no loss\nhelp: return it alone, first in a tuple, or as `loss` in a dict"
        )
    if not math.isfinite(turned.loss) or any(map(is_broken, turned.weights.values())):
        raise XcheckError(f"NaN or infinity appears in {who}, so it is no use as a baseline")
    return turned


def _probed(
    trainer: Trainer, batches: Sequence[Inputs], made_up: Sequence[Mapping[str, Array]]
) -> Iterator[Turned]:
    trainer.begin(made_up[0])
    for at, gradients in enumerate(made_up[1:]):
        if (turned := trainer.turn(Turn(batches[at % len(batches)], {}, gradients))).failure:
            return
        yield turned


def _mark(arrays: Mapping[str, Array]) -> Array:
    return np.asarray(sum(sketch(arrays[name]) for name in sorted(arrays)))
