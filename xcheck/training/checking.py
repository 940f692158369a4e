"""Comparing two training steps.

The reference's trainer is driven in a fixed order, each part after a `begin`: a recording of step 0; the
real run; for a random step, the turns before the last step and its recording; the probes. Anything further
is asked only once the sides differ.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from xcheck.causes.failures import RAISES
from xcheck.engine.edges import Images
from xcheck.engine.masks import fixed_draws
from xcheck.engine.pair import Pair
from xcheck.engine.runs import both
from xcheck.engine.tally import Tally, listed
from xcheck.errors import Raised, XcheckError
from xcheck.report.data import Finding
from xcheck.tape.data import Failure
from xcheck.tape.training import Trainer
from xcheck.training import runs
from xcheck.training.blame import Blame
from xcheck.training.bridge import Bridge
from xcheck.training.course import Course
from xcheck.training.detours import ALIKE, Detour, agree_as_a_whole, find_detour, own_update_error
from xcheck.training.idle import Names, without_idle_gradients
from xcheck.training.ladder import probe_steps
from xcheck.training.later import judge_later_steps
from xcheck.training.lockstep import Lockstep
from xcheck.training.probing import ladder_run, warm_up_run
from xcheck.training.rewrites import rewritten
from xcheck.training.runs import RealRun
from xcheck.training.scaling import loss_scale
from xcheck.training.steps import Stepped, record_step
from xcheck.weights.checks import loading_finding

_MOST_DETOURS = 3
_FAR = 0.01
"""No rounding parts two updates by this much."""
_AS_GIVEN = Images()


def compare_steps(
    plain: Pair,
    trainers: tuple[Trainer, Trainer],
    course: Course,
    images: Images = _AS_GIVEN,
    model: Tally | None = None,
) -> list[Tally]:
    """`plain` holds the two models, with the weights to start from and the map between them.

    `model` is what their comparison found. It comes back first, without what training makes moot.
    """
    own = {name: plain.port.weight(name) for name in plain.port.own}
    training = _Training(plain, Lockstep(trainers, Bridge(plain), course, images, own, plain.port.is_remote))
    try:
        with np.errstate(all="ignore"):
            steps = training.run()
    finally:
        both(trainers[0].end, trainers[1].end, at_once=plain.port.is_remote)
    if model is None:
        return [steps]
    trains_alike = not steps.doubts and all(f.phase in ("state", "update") for f, _ in steps.findings)
    return _together(without_idle_gradients(model, plain, training.trained, lambda: trains_alike), steps)


def _together(model: Tally, steps: Tally) -> list[Tally]:
    """A fault that both show is reported once: at step 0, as the model's comparison has it."""

    def is_same(first: Finding, second: Finding) -> bool:
        is_there = first.tensor == second.tensor or (first.lines[:1] == second.lines[:1] != ())
        return is_there and first.phase in (second.phase, "weights") and second.cause in (None, first.cause)

    known = [finding for finding, _ in model.findings]
    fresh = [entry for entry in steps.findings if not any(is_same(old, entry[0]) for old in known)]
    shows = any(finding.step == 0 and finding.phase != "update" for finding, _ in steps.findings)
    dated = [(replace(f, step=0) if shows or f.phase == "weights" else f, s) for f, s in model.findings]
    # Training mode is no mistake here, and the masks have been made the same.
    warnings = [words for words in model.warnings if known or "training mode" not in words]
    return [replace(model, findings=dated, warnings=warnings), replace(steps, findings=fresh)]


def _may_be_rewritten(first: Tally, real: RealRun) -> bool:
    """The updates differ, and so does the gradient at the boundary, or a step takes several."""
    phases = {finding.phase for finding, _ in first.findings}
    differ = bool(real.updates.first(real.updates.graded[1])) and not real.ending
    if not (differ and phases <= {"loss", "gradient"}):
        return False
    return bool(phases) or real.rows[0].gradient > ALIKE or max(real.crossings) > 1


def _check_form(who: str, failure: Failure | None, arguments: int) -> None:
    """A call with the wrong arguments fails before any of the user's lines."""
    if (
        failure
        and failure.message.startswith("TypeError")
        and "argument" in failure.message
        and not failure.lines
    ):
        raise XcheckError(
            f"the step of {who} cannot be called: {failure.message}\n"
            "help: `make_step(model)` must return `step(*inputs, *targets)`; "
            f"`inputs` and `targets` give it {arguments} argument{'s' * (arguments != 1)}"
        )


class _Training:
    def __init__(self, plain: Pair, lockstep: Lockstep) -> None:
        self.plain, self.lockstep, self.tally = plain, lockstep, Tally()
        self.names = plain.reference.name, plain.port.name
        self.trained: Names = plain.reference.own, plain.port.own
        """Each side's weights that get a gradient."""
        self._has_boundary = True
        """What is put in at the boundary reaches the port's optimizer."""

    def run(self) -> Tally:
        first = self._first_step()
        if not first.has_losses:
            self._check_ending(runs.real_run(self.lockstep, ()), first)
            if not self.tally.findings and not self.tally.doubts:
                self.tally.doubts.append("the gradient of a step could not be recorded")
            return self.tally
        (theirs, ours), bridge = first.tapes, self.lockstep.bridge
        state = [name for name in ours.state if theirs.state.keys() & bridge.map.sources(name)]
        real, detours = self._real_run(state)
        if real.rows:
            self.trained = real.updates.graded
        found = first.tally(self.trained)
        if not detours and _may_be_rewritten(found, real):
            if undone := self._undo_rewrite(first, state):
                first, real = undone
                found = first.tally(self.trained)
            elif agree_as_a_whole(self.lockstep, real.updates.gaps):
                return self._undecided(first, real, found)
        self.tally = found
        for detour, names in detours:
            blame = Blame(self.lockstep, first.tapes, real, None, self.tally)
            blame.add("gradient", detour.step, names, detour.cause, detour.diagnosis)
        self._check_ending(real, first)
        if not real.rows:
            return self.tally
        self._note_rewrite()
        self._check_learning(real, first)
        self._check_loading(first)
        if self._is_clean and not bridge.untied(*real.updates.learned):
            self._append(judge_later_steps(self.plain, self.lockstep, real, first))
        if self._has_boundary:
            self._check_updates(real, first, state)
        if self._is_clean and max(real.crossings) > 1 and (all(self.lockstep.draws) or not first.is_masked):
            self._check_sum(real, first)
        if self.tally.findings or not self.plain.reference.is_stored:
            self.tally.drift = runs.free_run(self.lockstep, real, self.names[1])
        return self.tally

    @property
    def _is_clean(self) -> bool:
        return not (self.tally.findings or self.tally.doubts)

    def _append(self, more: Tally) -> None:
        self.tally.findings += more.findings
        self.tally.doubts += more.doubts
        self.tally.notes += more.notes
        self.tally.not_compared += more.not_compared

    def _first_step(self) -> Stepped:
        record = partial(record_step, self.plain, step=0)
        first = record(self.lockstep)
        for side, taped in enumerate(first.tapes):
            _check_form(self._who(side), taped.step.tape.failure, len(taped.run.inputs.args))
        if failure := first.tapes[0].step.tape.failure:
            raise Raised(f"the step of {self._who(0)}", failure)
        if not first.has_losses:
            return first
        # A baseline holds its steps as they ran, with masks of their own.
        if first.is_masked and not self.plain.reference.is_stored:
            theirs, ours = (fixed_draws(taped.run) for taped in first.tapes)
            self.lockstep = replace(self.lockstep, draws=(theirs, ours))
            first = replace(first, lockstep=self.lockstep)
        if first.extends_bridge():
            first = record(self.lockstep)
        if first.has_losses and (scale := loss_scale(first)):
            self.lockstep = replace(self.lockstep, scale=scale)
            first = record(self.lockstep)
        return first

    def _real_run(self, state: list[str]) -> tuple[RealRun, list[tuple[Detour, list[str]]]]:
        """With each detour that had to be undone, and the tensors that it touched."""
        real, detours = runs.real_run(self.lockstep, state), []
        if doubles := self.lockstep.bridge.doubles(real.first_gradients):
            self.lockstep = replace(self.lockstep, doubles=doubles)
            real = runs.real_run(self.lockstep, state)
        for _ in range(_MOST_DETOURS):
            if not (detour := find_detour(self.lockstep, real, state)):
                break
            detours.append((detour, [n for n in self.lockstep.bridge.shapes if n in real.updates.gaps]))
            if detour.lockstep is None:
                self._has_boundary = False
                break
            self.lockstep = detour.lockstep
            real = runs.real_run(self.lockstep, state)
        return real, detours

    def _undo_rewrite(self, first: Stepped, state: list[str]) -> tuple[Stepped, RealRun] | None:
        """The first step and the real run again, if the losses and the updates then agree."""
        if not (undone := rewritten(first, self.trained)):
            return None
        undone = replace(undone, doubles=self.lockstep.doubles)
        real = runs.real_run(undone, state)
        if real.ending or not all(math.isclose(*row.losses, rel_tol=ALIKE) for row in real.rows):
            return None
        if real.updates.first(real.updates.graded[1]):
            return None
        self.lockstep = undone
        return record_step(self.plain, undone, 0), real

    def _undecided(self, first: Stepped, real: RealRun, found: Tally) -> Tally:
        line = "".join(
            f" ({line})" for line in first.tapes[real.crossings[1] >= real.crossings[0]].step.crossings[:1]
        )
        doubt = (
            f"the sides train alike on this batch, but hand their optimizers other gradients{line}, "
            "in a way that cannot be undone; so their losses and optimizers could not be probed"
        )
        drift = runs.free_run(self.lockstep, real, self.names[1])
        return Tally(doubts=[doubt], segments=found.segments, agreeing=found.agreeing, drift=drift)

    def _note_rewrite(self) -> None:
        undone = "which was undone for the comparison"
        if (scale := self.lockstep.scale) != 1:
            self.tally.notes.append(f"{self._who(1)} differentiates {scale:.6g} times the loss, {undone}")
        for side, penalty in enumerate(self.lockstep.penalties):
            if penalty:
                self.tally.notes.append(
                    f"{self._who(side)} has the decay of {listed(penalty)} in its loss, {undone}"
                )

    def _check_updates(self, real: RealRun, first: Stepped, state: list[str]) -> None:
        ladder, told = ladder_run(self.lockstep, real, first.tapes[1].run.own, state)
        blame = Blame(self.lockstep, first.tapes, real, ladder, self.tally)
        blame.report()
        self._append(told)
        differ = real.updates.gaps or not ladder or ladder.gaps or self._has_update_finding
        if differ or told.doubts or self.plain.reference.is_stored:
            return
        warm_up, told = warm_up_run(self.lockstep, real, first.tapes[0].step.tape)
        if warm_up:
            blame.report_warm_up(warm_up)
        if not self._has_update_finding:
            self._append(told)

    @property
    def _has_update_finding(self) -> bool:
        return any(finding.phase == "update" for finding, _ in self.tally.findings)

    def _check_sum(self, real: RealRun, first: Stepped) -> None:
        """The substitute is given at one crossing, and so does not show what becomes of the others."""
        steps = min(len(real.rows), probe_steps(0))
        if own_update_error(self.lockstep, steps) > _FAR:
            line = first.tapes[real.crossings[1] > 1].step.crossings[0]
            self.tally.doubts.append(f"the gradients of one step ({line}) are not simply added up")

    def _check_ending(self, real: RealRun, first: Stepped) -> None:
        if real.ending is None:
            return
        side, why = real.ending
        who, step, taped = self._who(side), len(real.rows), first.tapes[side].step
        place = f" ({taped.crossings[0]})" if taped.crossings else ""
        if isinstance(why, Failure) and not side:
            raise Raised(f"step {step} of {who}", why)
        if isinstance(why, Failure):
            finding = Finding(
                side=self.names[1],
                phase="update" if taped.crossings else "forward",
                step=step,
                tensor=why.path or "the step",
                lines=why.lines,
                cause=RAISES,
                confirmed=True,
                summary=f"raises {why.message}",
            )
            self.tally.findings.append((finding, None))
        elif why == runs.NO_LOSS:
            raise XcheckError(
                f"the step of {who} returns no loss{place}\n"
                "help: return it as a scalar, first in a tuple, or under `loss` in a dict"
            )
        elif why == runs.NO_GRADIENT:
            words = "takes its gradient in a way that cannot be followed" if place else "takes no gradient"
            self.tally.doubts.append(f"step {step} of {who} {words}{place}, so the updates are not compared")
        else:
            words = f"NaN or infinity appears in step {step} of {who}{place}"
            self.tally.doubts.append(f"{words}, so the steps from there on are not compared")

    def _check_learning(self, real: RealRun, first: Stepped) -> None:
        learned, weights = real.updates.learned, self.lockstep.bridge.map
        if not learned[0] and not real.ending:
            where = "".join(f" ({line})" for line in first.tapes[0].step.crossings[:1])
            raise XcheckError(
                f"{len(real.rows)} steps of {self._who(0)} take a gradient{where} and change no parameter\n"
                "help: the step must update the model that `make_step` was given, at a rate above zero"
            )
        for side, known in enumerate((set(weights.origins), set(weights.targets))):
            if (lone := sorted(learned[side] - known)) and not self.tally.findings:
                self.tally.doubts.append(
                    f"{self._who(side)} trains {listed(lone)}, which nothing is paired with"
                )
            if real.crossings[side] > len(lines := first.tapes[side].step.crossings) > 0:
                self.tally.doubts.append(f"how often {self._who(side)} takes a gradient varies ({lines[0]})")

    def _check_loading(self, first: Stepped) -> None:
        """The steps ran on the reference's values, also where only the loss reads one of the port's own."""
        plain, graph, weights = self.plain, first.tapes[1].run.graph, self.lockstep.bridge.map
        judged = set(plain.port.graph.weights_of(plain.port.graph.live))
        loaded = Pair(plain.reference, plain.port, weights)
        for name in graph.weights_of(graph.live):
            if name not in judged and name in plain.map.targets and not loaded.is_same(name):
                pair = Pair(first.tapes[0].run, replace(first.tapes[1].run, given={}), weights)
                self.tally.findings.append((replace(loading_finding(pair, name, True), step=0), None))

    def _who(self, side: int) -> str:
        name = self.names[side]
        return f"the {name}" if name in ("reference", "port") else name
