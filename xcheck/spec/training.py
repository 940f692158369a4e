"""A spec's training: each generated step against the reference's, as a user's own would be."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from threading import Lock

from xcheck.causes import learning
from xcheck.causes.failures import RAISES
from xcheck.causes.updates import ids
from xcheck.engine.pair import Pair
from xcheck.engine.tally import Tally, listed
from xcheck.report.data import Finding
from xcheck.spec.comparing import Recorded
from xcheck.spec.plan import PARTS, Plan
from xcheck.spec.program import Program, can_train, write
from xcheck.spec.referee import Departure, departures
from xcheck.spec.sides import Builder, file_of
from xcheck.spec.steps import held_slots
from xcheck.training.checking import compare_steps
from xcheck.training.course import Course

_UPDATING = ("optimizer", "schedule", "clip")
_PART_OF = {ids.SCHEDULE: "schedule", ids.CLIPPING: "clip"}
_OF_LAYERS = (learning.REDUNDANT_BIAS, learning.FROZEN, learning.UNTIED)


class Trainings:
    """Every finding's `tensor` is a layer or a part of the training.

    The steps are led by the reference. Where the NumPy formulas stand in for it, they are led by the first
    framework that trains, fully translated, and that one is held to the formulas.
    """

    def __init__(self, plan: Plan, builder: Builder, course: Course, names: Sequence[str]) -> None:
        self._plan, self._builder, self._course, self._names = plan, builder, course, names
        self._leader = next(filter(can_train, names), None)
        self._lock = Lock()
        self._led: Recorded | None = None
        self._departed: dict[str, Departure] | None = None

    def check(self, reference: Recorded, side: Recorded, layers: Sequence[Tally]) -> list[Tally]:
        """`layers` is what the comparison of this side's layers found; it is not said again."""
        name = side.run.name
        if name == "numpy" and self._leader:
            return [self._by_formulas(reference)]
        if why := self._obstacle(side.program) or self._obstacle(self._lead(reference).program):
            return [Tally(not_compared=[f"the training of {name}, {why}"])]
        if name == self._leader and not side.program.literal:
            return []
        known = [finding for tally in layers for finding, _ in tally.findings]
        tallies: list[Tally] = []
        while True:
            tally = self._compare(self._lead(reference), side, known)
            raised = [x for x, _ in tally.findings if x.cause == RAISES and x.tensor in side.program.literal]
            if not raised:
                return [*tallies, tally]
            # As with a layer, the part gets its finding and is translated for the rest.
            tallies.append(Tally([(raised[0], None)]))
            rest = {part: native for part, native in side.program.literal.items() if part != raised[0].tensor}
            side = Recorded.of(self._builder, write(self._plan, name, rest))

    def _lead(self, reference: Recorded) -> Recorded:
        assert self._leader
        if reference.run.name == self._leader:
            return reference
        with self._lock:
            self._led = self._led or Recorded.of(self._builder, write(self._plan, self._leader, {}))
            return self._led

    def _obstacle(self, program: Program) -> str | None:
        if not program.trains:
            return "which cannot train"
        if program.skipped:
            return f"since {program.framework} cannot express {listed(program.skipped)}"
        clip = self._plan.training and self._plan.training.clip
        if clip and clip.op.kind == "tensor":
            theirs, ours = _tensors(write(self._plan, self._plan.convention, {})), _tensors(program)
            if others := [x for x in ours if ours[x] != theirs.get(x) and x not in program.literal]:
                words = f"{program.framework} holds the weights of {listed(others)} in other tensors"
                return f"since {words} than {self._plan.convention}, and clipping by tensor depends on that"
        return None

    def _compare(self, leader: Recorded, side: Recorded, known: Sequence[Finding]) -> Tally:
        pair = Pair(leader.run, side.run, self._builder.weight_map(leader.program, side.program))
        trainers = self._builder.trainer(leader.program), self._builder.trainer(side.program)
        [tally] = compare_steps(pair, trainers, self._course)
        programs = {leader.run.name: leader.program, side.run.name: side.program}
        named = (_named(finding, programs[finding.side]) for finding, _ in tally.findings)
        found = [finding for finding in named if not _is_known(finding, known)]
        if steps := [
            x.step or 0 for x in found if x.phase in ("loss", "state", "update") and x.cause != RAISES
        ]:
            theirs = self._departures(leader)
            ours = departures(side, trainers[1], self._course, min(max(steps) + 2, self._course.steps))
            names = leader.run.name if self._leader == self._names[0] else None, side.run.name
            found = [replace(x, referee=x.referee or _referee(x, names, (theirs, ours))) for x in found]
        return replace(tally, findings=[(finding, None) for finding in found])

    def _departures(self, leader: Recorded) -> dict[str, Departure]:
        with self._lock:
            if self._departed is None:
                trainer = self._builder.trainer(leader.program)
                self._departed = departures(leader, trainer, self._course, self._course.steps)
            return self._departed

    def _by_formulas(self, reference: Recorded) -> Tally:
        leader = self._lead(reference)
        if why := self._obstacle(leader.program):
            return Tally(not_compared=[f"the training of numpy, {why}"])
        name, stands_in = leader.run.name, leader is not reference
        tally = Tally(not_compared=["the loss and running statistics of numpy after step 0"])
        if stands_in:
            tally.notes.append(
                f"the training was compared with that of {name}, translated and held to the formulas"
            )
        for part, x in self._departures(leader).items():
            finding = Finding(
                side=name if stands_in else "numpy",
                phase=x.phase,
                step=x.step,
                tensor=part,
                summary=f"{name} departs from the NumPy formula",
                error=x.error,
                rounding=x.rounding,
            )
            tally.findings.append((finding, None))
        return tally


def _tensors(program: Program) -> dict[str, list[list[str]]]:
    """How each layer's trainable slots are spread over its native weights."""
    return {x: sorted(map(sorted, held_slots(draft).values())) for x, draft in program.drafts.items()}


def _named(finding: Finding, program: Program) -> Finding:
    name = _name(finding, program)
    if finding.cause == RAISES and name in PARTS:
        finding = replace(finding, phase="loss" if name == "loss" else "state" if name == "ema" else "update")
    places = () if name in PARTS else filter(None, (_owner(weight, program) for weight in finding.places))
    return replace(finding, tensor=name, places=tuple(dict.fromkeys(places)))


def _name(finding: Finding, program: Program) -> str:
    at = {f"{file_of(program.framework)}:{line}": name for line, name in program.layer_at.items()}
    written, owner = next((at[x] for x in finding.lines if x in at), None), _owner(finding.tensor, program)
    if finding.cause == RAISES:
        literal = [part for part in PARTS if part in program.literal]
        is_to_blame = written in program.literal or not literal
        return written if written and is_to_blame else [*literal, "optimizer"][0]
    if finding.phase == "loss":
        return "loss"
    if finding.phase == "update" and finding.cause not in _OF_LAYERS:
        suspects = [part for part in _UPDATING if part in program.literal]
        suspects = suspects or [part for part in _UPDATING if part in program.plan.lines]
        return part if (part := _PART_OF.get(finding.cause or "", "")) in suspects else suspects[0]
    if finding.phase in ("state", "update"):
        return owner or written or "optimizer"
    return written or owner or "loss"


def _owner(tensor: str, program: Program) -> str | None:
    """The layer of a weight or a module."""
    if tensor.startswith("ema."):
        return "ema"
    head = tensor.partition(".")[0]
    for layer, draft in program.drafts.items():
        if head == draft.name or any(head == name.partition(".")[0] for name in draft.placings):
            return layer
    return None


def _is_known(finding: Finding, known: Sequence[Finding]) -> bool:
    """The layers were compared at exact cuts, and with probes, so the step has nothing to add about them."""
    if finding.tensor in PARTS:
        return False
    if finding.phase in ("forward", "gradient") and not finding.step:
        return bool(known)
    return any(old.tensor == finding.tensor and old.phase == "weights" for old in known)


def _referee(
    finding: Finding, names: tuple[str | None, str], found: Sequence[Mapping[str, Departure]]
) -> str | None:
    """The reference has no name if the formulas stand in for it."""
    key = "optimizer" if finding.tensor in _UPDATING else finding.tensor
    theirs, ours = (key in each and each[key].phase == finding.phase for each in found)
    if names[0] is None or theirs == ours:
        both = "both sides depart" if names[0] else f"{names[1]} departs"
        return f"{both} from the NumPy formula" if ours else None
    wrong, right = names if theirs else names[::-1]
    return f"{wrong} departs from the NumPy formula; {right} follows it"
