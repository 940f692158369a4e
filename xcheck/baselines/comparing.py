"""A recording against a live model, by the engine, and the result in a baseline's terms."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from xcheck.baselines import changes
from xcheck.baselines.changes import Maker
from xcheck.baselines.data import Recording, draws_of
from xcheck.baselines.restored import Restored, draws_alike, namesakes
from xcheck.baselines.stored import Stored
from xcheck.engine.edges import Images
from xcheck.engine.models import Comparison, Options
from xcheck.engine.pair import Pair
from xcheck.engine.runs import Run
from xcheck.engine.tally import Tally
from xcheck.report.data import Finding
from xcheck.report.profile import Profile
from xcheck.sides import Given, Opened
from xcheck.tape.data import Array, Tape
from xcheck.tape.precision import Precision
from xcheck.tape.protocol import About
from xcheck.weights.elements import Strided
from xcheck.weights.mapping import Move, Piece, WeightMap
from xcheck.weights.pairing import same_elements

Origin: TypeAlias = Literal["code", "fixed", "spec"]
"""Where a side's own weights come from. Fixed ones, as a file's, cannot have been drawn."""

BASELINE = "baseline"
_OF_PORTS = re.compile("left in training mode|it draws random numbers")
_WORDS = re.compile(r"(?<![\w/.-])(?:the )?(port|reference)('s)?(?![\w/-]|\.\w)")


@dataclass(frozen=True)
class Verified:
    name: str
    label: str
    tallies: list[Tally]
    runs: tuple[Run, Run]


def verify_side(
    name: str, maker: Maker, opened: Opened, origin: Origin, given: Given | None = None, *, is_remote: bool
) -> Verified:
    """A side against its own recording. `given` has today's inputs, unless they come from the baseline."""
    recording, own = maker.recording, Tally()
    if recording.widened:
        opened.side.use(Precision("float32"))
    names = namesakes(opened.side, recording)
    is_restored = names is not None and origin != "fixed"
    weights = {ours: recording.weights[old].value for ours, old in (names or {}).items() if is_restored}
    constants: Callable[[Tape], dict[int, Array]] = (
        (lambda _: {})
        if origin == "fixed"
        else partial(changes.drawn_constants, maker, opened.side, tally=own)
    )
    side: Any = Restored(opened.side, recording, weights, constants)
    pins = names if names and is_restored else {}
    # The inputs were stored as this side takes them, so they are never transposed.
    options = Options(origin != "fixed" and names is None, pins, ("channels_last",) * 2, is_remote)
    stored = Stored(recording, is_pinned=_draws_alike(opened, recording, weights))
    comparison = Comparison((stored, side), recording.inputs, options, _values(recording))
    tally, pair = comparison.run(), comparison.pair
    plain = _by_name(pair, names) if names and is_restored else pair
    if origin == "code":
        changes.check_weights(maker, opened.side, plain, own)
    if given and origin != "spec":
        changes.check_arguments(maker, given, own)
    changes.check_outputs(pair, comparison.outputs, own)
    _trim(tally, recording, origin)
    if recording.widened or opened.precision:
        tally.not_compared.append("the rounding of other precisions than float32, which no baseline holds")
    tallies = _with_steps(tally, plain, recording, opened, Images())
    tallies = [_reworded(each, {"reference": BASELINE, "port": name}) for each in tallies]
    own.findings = [(replace(finding, side=name), None) for finding, _ in own.findings]
    tallies[0].findings[:0] = own.findings
    tallies[0].doubts += own.doubts
    tallies[0].notes += own.notes
    tallies[0].notes[:0] = _differences(name, recording, pair.port.about, opened)
    return Verified(name, opened.label, tallies, (pair.reference, pair.port))


def converts_as_before(reference: Opened, theirs: Recording, ours: Recording) -> bool:
    """Whether the recorded port held the reference's weights, and today's reference still has those.

    No seed can then explain other weights in the port, even if all of them have changed.
    """
    sources = [w.value for w in theirs.weights.values() if w.parameter and w.value.size > 1]
    was_converted = any(same_elements(w.value, x) for w in ours.weights.values() for x in sources)
    return was_converted and _shares_any(reference, theirs)


def _shares_any(opened: Opened, recording: Recording) -> bool:
    """Whether a weight of varied values is as it was stored. Another seed would have changed them all."""
    names = namesakes(opened.side, recording) or {}
    own = opened.side.weights()
    pairs = (
        (own[name].value, recording.weights[old].value) for name, old in names.items() if own[name].parameter
    )
    return any(len(np.unique(new.flat[:8])) > 2 and np.array_equal(new, old) for new, old in pairs)


def _trim(tally: Tally, recording: Recording, origin: Origin) -> None:
    """Leave out what matters only between two implementations."""
    tally.warnings = [words for words in tally.warnings if not _OF_PORTS.search(words)]
    tally.notes = [words for words in tally.notes if origin != "spec" or "test is weak" not in words]
    if not recording.about.gradients:
        tally.not_compared = [words for words in tally.not_compared if "gradients" not in words]
        tally.not_compared.append(f"gradients, which {recording.about.framework} cannot take")


def _with_steps(
    model: Tally, plain: Pair, recording: Recording, opened: Opened, images: Images
) -> list[Tally]:
    if recording.trained and opened.trainer and not plain.port.graph.tape.failure:
        from xcheck.baselines.training import compare_with_log

        return compare_with_log(model, plain, recording, opened.trainer, images)
    if recording.trained or opened.trainer:
        model.not_compared.append("training, which only one side can run")
    return [model]


def _by_name(pair: Pair, names: Mapping[str, str]) -> Pair:
    """With every weight paired, also those that the forward pass has no use for."""
    shapes = {name: weight.value.shape for name, weight in pair.port.own.items()}
    places = {name: Strided.whole(0, shapes[name]) for name in names}
    pieces = (Piece(name, source, places[name], places[name]) for name, source in names.items())
    moves = [Move([piece.port], [piece.reference], partial(list, [piece])) for piece in pieces]
    return Pair(pair.reference, pair.port, WeightMap(moves, shapes))


def verify_port(recording: Recording, opened: Opened, *, copy: bool, pinned: Mapping[str, str]) -> Verified:
    """A port against the recording of its reference."""
    options = Options(copy, pinned, (recording.layout, opened.layout), is_remote=True)
    sides = Stored(recording, is_pinned=False), opened.side
    comparison = Comparison(sides, recording.inputs, options, _values(recording))
    tally, about = comparison.run(), recording.about
    tally.notes.append(f"the reference is a recording of {about.framework} {about.version} on {about.device}")
    pair = comparison.pair
    tallies = _with_steps(tally, pair, recording, opened, comparison.images)
    for each in tallies:
        each.findings = [
            (replace(f, side=BASELINE) if f.side == "reference" else f, s) for f, s in each.findings
        ]
    return Verified("port", opened.label, tallies, (pair.reference, pair.port))


def _draws_alike(opened: Opened, recording: Recording, weights: Mapping[str, Array]) -> bool:
    tape = recording.kept.tape
    return bool(draws_of(tape)) and draws_alike(opened.side.record(recording.inputs, weights), tape)


def _differences(name: str, recording: Recording, about: About, opened: Opened) -> Iterator[str]:
    """What is otherwise around the side than when it was recorded."""
    then, now = (
        _around(recording.about, recording.versions),
        _around(about, opened.side.versions(about.framework)),
    )
    # One side may have imported a library that the other had no use for.
    always = {*_around(recording.about, {}), *_around(about, {})}
    found = [
        f"{key} was {then.get(key, 'not in use')} and is {now.get(key, 'not in use')}"
        for key in {**then, **now}
        if then.get(key) != now.get(key) and (key in always or key in then.keys() & now.keys())
    ]
    if found:
        yield f"{name}, since its recording: {'; '.join(found)}"


def _reworded(tally: Tally, sides: Mapping[str, str]) -> Tally:
    """The engine speaks of a port and its reference."""

    def words(text: str) -> str:
        names = {"port": "today's run", "port's": "today's", "reference": "the baseline"}
        return _WORDS.sub(lambda m: names.get(m[1] + (m[2] or ""), "the baseline's"), text)

    def finding(old: Finding) -> Finding:
        return replace(
            old,
            side=sides.get(old.side, old.side),
            summary=words(old.summary),
            fix=old.fix and words(old.fix),
            referee=old.referee and words(old.referee),
            where=old.where and words(old.where),
            reference_lines=(),  # The file may have changed since.
        )

    return Tally(
        findings=[(finding(old), segment) for old, segment in tally.findings],
        warnings=list(map(words, tally.warnings)),
        doubts=list(map(words, tally.doubts)),
        notes=list(map(words, tally.notes)),
        not_compared=list(map(words, tally.not_compared)),
        segments=tally.segments,
        agreeing=tally.agreeing,
        drift=replace(tally.drift, side=sides["port"]) if tally.drift and tally.findings else None,
        profile=tally.profile and _renamed(tally.profile, sides),
    )


def _renamed(profile: Profile, sides: Mapping[str, str]) -> Profile:
    """Without the baseline's lines, since the file may have changed."""
    rows = tuple(replace(row, reference=replace(row.reference, line=None)) for row in profile.rows)
    return replace(profile, reference=sides["reference"], side=sides["port"], rows=rows)


def _values(recording: Recording) -> dict[str, Array]:
    """Given as replacements, so that the engine varies none of them."""
    return {name: weight.value for name, weight in recording.weights.items()}


def _around(about: About, versions: Mapping[str, str]) -> dict[str, str]:
    own, _, others = about.version.removesuffix(")").partition(" (")
    named = dict(part.partition(" ")[::2] for part in others.split(", ") if part)
    return {**versions, about.framework: own, **named, "the device": about.device, **about.flags}
