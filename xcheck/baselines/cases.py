"""Recording and verifying a case: which of its sides are stored, and what each is compared with."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from xcheck.baselines import files, identity
from xcheck.baselines.changes import Maker, with_repeats
from xcheck.baselines.checkpoints import files_for
from xcheck.baselines.comparing import (
    BASELINE,
    Origin,
    Verified,
    converts_as_before,
    verify_port,
    verify_side,
)
from xcheck.baselines.data import Baseline, Recording
from xcheck.baselines.models import attempt, kind_of, record_model, record_port
from xcheck.case.data import Case, SideSource
from xcheck.engine.runs import Run, both
from xcheck.engine.tally import Tally
from xcheck.engine.verdict import rounding_of
from xcheck.errors import Raised, XcheckError
from xcheck.frameworks import is_installed
from xcheck.outputs import kinds
from xcheck.outputs.reads import files_of_case
from xcheck.outputs.writing import Output
from xcheck.report.building import build, side_report
from xcheck.report.data import Report, SideReport
from xcheck.sides import Given, Opened, open_reference, open_side, why_absent
from xcheck.workers.pool import Pool
from xcheck.workers.signs import frameworks_of


def record_case(case: Case, pool: Pool, baselines: Path, *, update: bool, force: bool) -> list[str]:
    """Returns what there is to say, a line each."""
    file = identity.file_for(case.path, baselines)
    if file.is_file():
        Output(file, kinds.BASELINE, force, partial(files_of_case, case.path)).require_replaceable(file)
    if file.exists() and not update:
        raise files.Exists(file)
    if case.spec and not case.port:
        from xcheck.baselines.specs import record_spec

        found, notes = record_spec(case.spec, pool), list[str]()
    else:
        found, notes = _record_models(case, pool)
    sides = {name: each for name, each in found.items() if isinstance(each, Recording)}
    raising = {name: kind_of(each) for name, each in found.items() if isinstance(each, Raised)}
    notes += [f"{name} raises {kind}, so only that is stored" for name, kind in raising.items()]
    baseline = Baseline(identity.fingerprint(case.path), sides, raising)
    size = files.write(file, baseline, Path(case.path).parent.resolve(), update=update)
    return [f"recorded: {case.path}; {', '.join(sides)} in {file}; {size / 1000:,.1f} kB", *notes]


def verify_case(case: Case, pool: Pool, baselines: Path, *, rounding: bool) -> Report:
    digests = identity.fingerprint(case.path)
    file = identity.find(case.path, baselines, digests)
    baseline = files.read(file, Path(case.path).parent.resolve())
    is_spec = bool(case.spec and not case.port)
    was_spec = "reference" not in baseline.sides
    if changed := identity.changes(baseline.case, digests) or (["port"] if is_spec != was_spec else []):
        raise XcheckError(
            f"the case has changed since its baseline {file} was recorded: `{'`, `'.join(changed)}`\n"
            "help: undo the change, or run `xcheck record --update` in the environment that you trust"
        )
    general = Tally()
    if file != identity.file_for(case.path, baselines):
        general.notes.append(f"the baseline is {file}")
    if case.spec and is_spec:
        from xcheck.baselines.specs import verify_spec

        sides, generated = verify_spec(case.spec, baseline, pool, general)
    else:
        is_same_port = baseline.case.get("port") == digests.get("port")
        sides, generated = _verify_models(case, baseline, pool, general, is_same_port), {}
    return report_on(case.path, sides, generated, general, rounding=rounding)


def report_on(
    path: str, sides: Sequence[Verified], generated: Mapping[str, str], general: Tally, *, rounding: bool
) -> Report:
    """With `rounding`, each side's error against float64 is measured."""

    def about(run: Run, label: str) -> SideReport:
        return side_report(
            run, rounding_of(run, list(run.graph.tape.outputs)[-1:]) if rounding else None, label
        )

    tallies = [*(tally for side in sides for tally in side.tallies), general]
    abouts = {BASELINE: about(sides[0].runs[0], "the baseline")} | {
        x.name: about(x.runs[1], x.label) for x in sides
    }
    return build(path, tallies, generated, reference=BASELINE, sides=abouts)


def _record_models(case: Case, pool: Pool) -> tuple[dict[str, Recording | Raised], list[str]]:
    def reference() -> tuple[Recording, Given]:
        opened, given = open_reference(case, pool)
        recording = record_model("reference", opened, given, varies=case.weights == "copy", is_remote=True)
        if _origin(case.reference) == "code":
            recording = with_repeats(_maker(case, "reference", recording, pool), opened.side)
        return recording, given

    def port() -> Opened | str | None:
        return (why_absent(case.port, pool) or open_side("the port", case.port, pool)) if case.port else None

    recorded, opened = both(reference, port, at_once=True)
    recording, given = recorded
    found: dict[str, Recording | Raised] = {"reference": recording}
    if isinstance(opened, Opened):
        found["port"] = attempt(partial(record_port, opened, recording, given.course))
        if isinstance(ours := found["port"], Recording) and _origin(case.port) == "code":
            found["port"] = with_repeats(_maker(case, "port", ours, pool), opened.side)
    return found, [f"the port is not recorded: {_first_line(opened)}"] if isinstance(opened, str) else []


def _verify_models(
    case: Case, baseline: Baseline, pool: Pool, general: Tally, is_same_port: bool
) -> list[Verified]:
    """Each side against its recording. A port without one, or without its reference, meets that one's."""
    stored, port = baseline.sides["reference"], case.port
    absences = both(
        partial(_why_no_reference, case, stored, pool),
        lambda: why_absent(port, pool) if port else None,
        at_once=True,
    )
    if absences[0] and (not port or absences[1]):
        raise XcheckError(absences[0])
    if absences[0]:
        general.not_compared.append(f"today's reference: {_first_line(absences[0])}")
    if port and absences[1]:
        # An upgrade that breaks the import must not pass for a machine without the framework.
        is_broken = "port" in baseline.sides and _should_start(port)
        said = general.doubts if is_broken else general.not_compared
        said.append(f"today's port: {_first_line(absences[1])}")

    theirs, opened = both(
        lambda: None if absences[0] else open_reference(case, pool),
        lambda: open_side("the port", port, pool) if port and not absences[1] else None,
        at_once=True,
    )
    reference, given = theirs or (None, None)
    is_known = is_same_port and reference is not None
    origin = _origin(port)
    if reference and is_known and origin == "code" and case.weights == "keep" and "port" in baseline.sides:
        origin = "fixed" if converts_as_before(reference, stored, baseline.sides["port"]) else "code"

    def verify_reference() -> Verified | None:
        if reference is None:
            return None
        maker = _maker(case, "reference", stored, pool)
        return verify_side("reference", maker, reference, _origin(case.reference), given, is_remote=True)

    def verify_the_port() -> Verified | None:
        if opened is None:
            return None
        if is_known and "port" in baseline.sides:
            maker = _maker(case, "port", baseline.sides["port"], pool)
            return verify_side("port", maker, opened, origin, is_remote=True)
        if is_known and "port" in baseline.raising:
            again = attempt(partial(record_port, opened, stored, None))
            if isinstance(again, Raised) and kind_of(again) == baseline.raising["port"]:
                general.not_compared.append(f"the port, which raises {kind_of(again)} as it did before")
                return None
        if stored.varied and case.weights == "keep":
            raise XcheckError(
                "the case has changed since it was recorded: `weights` was `copy`, so they were varied\n"
                "help: give `weights: copy`, or record the reference again"
            )
        return verify_port(stored, opened, copy=case.weights == "copy", pinned=case.weight_map)

    return list(filter(None, both(verify_reference, verify_the_port, at_once=True)))


def _maker(case: Case, side: str, recording: Recording, pool: Pool) -> Maker:
    if side == "port" and (port := case.port):
        return Maker(
            recording, lambda: (open_side("the port", port, pool), None), partial(files_for, port.model)
        )
    sources = case.reference.model if case.reference else None, case.inputs, case.targets
    return Maker(
        recording,
        partial(open_reference, case, pool),
        partial(files_for, *sources, but=case.port.model if case.port else None),
    )


def _why_no_reference(case: Case, stored: Recording, pool: Pool) -> str | None:
    if case.reference:
        return why_absent(case.reference, pool)
    framework = stored.about.framework
    return None if is_installed(framework) else f"{framework} is not installed"


def _should_start(side: SideSource) -> bool:
    """Another environment or a GPU may well be missing here."""
    return not side.python and side.device == "cpu" and all(map(is_installed, frameworks_of(side.model)))


def _origin(source: SideSource | None) -> Origin:
    return "spec" if source is None else "code" if source.model.name else "fixed"


def _first_line(words: str) -> str:
    return words.partition("\n")[0]
