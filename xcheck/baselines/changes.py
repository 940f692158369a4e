"""Today's weights, constants, inputs and outputs against the stored ones. A change is a finding."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from xcheck.baselines import noise
from xcheck.baselines.checkpoints import Files
from xcheck.baselines.data import Recording
from xcheck.baselines.drawn import Difference, Values, is_same
from xcheck.causes import weights as causes
from xcheck.causes.registry import Diagnosis
from xcheck.engine.pair import Pair
from xcheck.engine.tally import Tally, listed
from xcheck.errors import XcheckError
from xcheck.report.data import Finding
from xcheck.sides import Given, Opened
from xcheck.tape.data import Array, Tape, is_float
from xcheck.tape.precision import Precision
from xcheck.tape.protocol import Side
from xcheck.tape.trees import leaves
from xcheck.weights.checks import weight_finding

_FIX = "undo the change, or record the baseline again"


@dataclass
class Maker:
    """The user's code that makes a side and its inputs."""

    recording: Recording
    build: Callable[[], tuple[Opened, Given | None]] | None = None
    """Runs it once more, as it is written. Only what is drawn without a seed then differs."""
    files: Callable[[], Files] = Files
    """Those that it may load."""
    is_stream_new: bool = False
    """Its seed now draws other parameters, so it may well draw other buffers and inputs."""

    @cached_property
    def _second(self) -> tuple[Opened, Given | None] | None:
        return self._built()

    def _built(self) -> tuple[Opened, Given | None] | None:
        with suppress(XcheckError):  # Without this evidence, fewer values count as drawn.
            if self.build:
                opened, given = self.build()
                if self.recording.widened:
                    opened.side.use(Precision("float32"))
                return opened, given
        return None

    def weights(self, first: Side) -> dict[str, Array]:
        """Of the second build, under the names of the first: Keras numbers its layers anew."""
        if not self._second:
            return {}
        names, side = list(first.weights()), self._second[0].side
        if len(weights := side.weights()) != len(names):
            side.record(self.recording.inputs, {})  # A lazy model builds now.
            weights = side.weights()
        return dict(zip(names, (x.value for x in weights.values()), strict=False))

    def tape(self) -> Tape | None:
        return self._second[0].side.record(self.recording.inputs, {}) if self._second else None

    def arguments(self, at: int) -> dict[str, Array]:
        built = self._built() if at else self._second
        return _arrays(_arguments(built[1])) if built and built[1] else {}

    def steady(self, side: Side) -> dict[str, Array]:
        """The side's parameters that are as they were recorded."""
        pairs = zip(side.weights().items(), self.recording.weights.values(), strict=False)
        return {
            name: x.value for (name, x), old in pairs if x.parameter and np.array_equal(x.value, old.value)
        }


def with_repeats(maker: Maker, side: Side) -> Recording:
    """The recording, with the names of the weights that a second build gives again."""
    if not (own := side.weights()) or not (again := maker.weights(side)):
        return maker.recording
    return replace(maker.recording, repeated=tuple(n for n, x in again.items() if is_same(own[n].value, x)))


def check_weights(maker: Maker, side: Side, pair: Pair, tally: Tally) -> None:
    """The comparison ran on the stored weights that `pair` maps. `side` still has its own."""
    recording, own, graph = maker.recording, side.weights(), pair.port.graph
    used = own if recording.trained else set(graph.weights_of(graph.live))
    statistics = {use.name for use in pair.uses[1].others if use.role.name in ("mean", "variance")}

    def source(name: str) -> Array:
        return recording.unvaried.get(name, recording.weights[name].value)

    stored = {name: pair.map.value(name, source) for name in own if name in used and name in pair.map.targets}
    if recording.varied and not recording.unvaried:
        stored = {name: x for name, x in stored.items() if not _was_varied(x, own[name].value)}
    today, kept = {name: own[name].value for name in stored}, set(recording.repeated or ())
    repeated = (
        None if recording.repeated is None else {n for n in stored if kept.intersection(pair.map.sources(n))}
    )
    for is_learned in (True, False):
        group = {n: x for n, x in stored.items() if (own[n].parameter or n in statistics) == is_learned}
        steady = {} if is_learned or not group else maker.steady(side)
        values = Values(
            group,
            today,
            lambda _: maker.weights(side),
            maker.files,
            repeated,
            steady,
            is_stream_new=maker.is_stream_new,
        )
        found = values.differences()
        maker.is_stream_new |= values.shows_new_stream(found)
        if changed := _tell(found, tally):
            name = changed[0]
            cause = causes.LAYOUT if causes.is_reordering(stored[name], today[name]) else causes.VALUE
            diagnosis = Diagnosis(summary=_summary(found, changed), fix=_FIX)
            finding = weight_finding(pair.port, name, cause, diagnosis)
            tally.findings.append((replace(finding, places=tuple(changed)), None))


def check_arguments(maker: Maker, given: Given, tally: Tally) -> None:
    """The inputs and the targets."""
    trained = maker.recording.trained
    course = trained.course if trained and given.course else None
    stored = _arguments(Given(maker.recording.inputs, course=course))
    today = _arguments(given if course else Given(given.inputs))
    arrays = _arrays(stored), _arrays(today)
    shared = {name: x for name, x in arrays[0].items() if name in arrays[1]}
    found = Values(
        shared, arrays[1], maker.arguments, maker.files, is_data=True, is_stream_new=maker.is_stream_new
    ).differences()
    for name in (name for name in stored | today if name not in shared):
        then, now = (_described(each.get(name)) for each in (stored, today))
        if then != now:
            found[name] = Difference("changed", f"is {now}, and was {then}")
    if changed := _tell(found, tally):
        summary, places = _summary(found, changed), tuple(changed)
        finding = Finding(side="port", phase="forward", tensor=places[0], summary=summary, fix=_FIX)
        tally.findings.insert(0, (replace(finding, places=places), None))


def check_outputs(pair: Pair, paired: Mapping[str, str], tally: Tally) -> None:
    gone = tuple(name for name in pair.reference.graph.tape.outputs if name not in paired)
    if gone and not pair.port.graph.tape.failure:
        summary = f"the model no longer returns the output {listed(name or 'that it had' for name in gone)}"
        finding = Finding(
            side="port", phase="forward", tensor=gone[0], summary=summary, fix=_FIX, places=gone
        )
        tally.findings.append((finding, None))


def drawn_constants(maker: Maker, side: Side, tape: Tape, tally: Tally) -> dict[int, Array]:
    """The stored values of the constants that were drawn: the weights of a plain function.

    The others stay today's, so the comparison finds where they matter.
    """
    old = maker.recording.kept.tape
    if not _is_alike(tape, old):
        return {}
    others = {*tape.inputs.values(), *tape.weights.values(), *(t for n in tape.nodes for t in n.outputs)}
    places = {
        f"constant {at}": at
        for at, x in enumerate(tape.values)
        if at not in others and x.size >= (1 if is_float(x) else noise.ENOUGH)
    }

    def constants(each: Tape | None) -> dict[str, Array]:
        return {name: each.values[at] for name, at in places.items()} if each and _is_alike(each, old) else {}

    then, now = constants(old), constants(tape)
    if all(is_same(x, now[name]) for name, x in then.items()):
        return {}
    values = Values(then, now, lambda _: constants(maker.tape()), maker.files, steady=maker.steady(side))
    found = values.differences()
    found = {name: each for name, each in found.items() if each.kind == "drawn"}
    _tell(found, tally)
    return {places[name]: old.values[places[name]] for name in found}


def _tell(found: Mapping[str, Difference], tally: Tally) -> list[str]:
    """Notes what was drawn and what is unsure. Returns the names of what has changed."""
    drawn, unsure, changed = (
        [name for name, each in found.items() if each.kind == kind] for kind in ("drawn", "unsure", "changed")
    )
    if drawn and not changed:
        tally.notes.append(f"the stored values stand in for new random draws of {listed(drawn)}")
    if unsure and not changed:
        tally.doubts.append(f"{unsure[0]} {_summary(found, unsure)}")
    return changed


def _summary(found: Mapping[str, Difference], names: list[str]) -> str:
    return found[names[0]].words + (f"; see also {listed(names[1:])}" if names[1:] else "")


def _arguments(given: Given) -> dict[str, Any]:
    targets = given.course.batch(0).args[given.course.inputs :] if given.course else ()
    parts = {"input": (given.inputs.args, given.inputs.kwargs), "target": (targets,)}
    return {
        f"{part} {name}": leaf
        for part, trees in parts.items()
        for tree in trees
        for name, leaf in leaves(tree).items()
    }


def _arrays(arguments: Mapping[str, Any]) -> dict[str, Array]:
    return {name: x for name, x in arguments.items() if isinstance(x, np.ndarray)}


def _described(leaf: object) -> str:
    return "absent" if leaf is None else "an array" if isinstance(leaf, np.ndarray) else repr(leaf)


def _is_alike(first: Tape, second: Tape) -> bool:
    forms = [
        ([(n.op, n.inputs, n.outputs) for n in t.nodes], [x.shape for x in t.values]) for t in (first, second)
    ]
    return forms[0] == forms[1]


def _was_varied(stored: Array, today: Array) -> bool:
    """For a baseline that lacks the constants from before they were varied, by up to 0.2 or 30%."""
    is_constant = today.min() == today.max() or np.isin(today, (0, 1)).all()
    return bool(is_constant and np.all(np.abs(stored - today) <= np.maximum(0.2, 0.3 * np.abs(today)) + 1e-6))
