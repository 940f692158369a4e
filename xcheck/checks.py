"""Running a case: choosing its sides, and handing them to the engine."""

import traceback
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from xcheck.case.arrays import read_arrays
from xcheck.case.data import Case, Expect, SideSource, Source
from xcheck.errors import XcheckError
from xcheck.report.data import Report
from xcheck.tape.protocol import Inputs
from xcheck.workers.pool import Pool, Worker
from xcheck.workers.signs import frameworks_of


@dataclass(frozen=True)
class Wishes:
    """What a caller asks for beyond the verdict."""

    literal: bool = False
    show_code: bool = False
    show_map: bool = False
    export: Path | None = None
    rounding: bool = True
    """Each side's error against float64, which costs a run of the whole model."""


def check(case: Case, pool: Pool, wishes: Wishes) -> Report:
    """Never raises for the case's sake: a case that cannot be run has the verdict `error`."""
    try:
        for frameworks in _frameworks(case):
            pool.worker(frameworks)  # Their imports overlap with each other's, and with the engine's.
        report = _check_models(case, pool, wishes) if case.port else _check_spec(case, pool, wishes)
    except XcheckError as error:
        report = failed(case.path, error)
    except Exception:
        report = Report(path=case.path, verdict="error", error=f"internal error\n{traceback.format_exc()}")
    pool.clear()
    is_judged = case.expect and report.verdict != "error" and not wishes.literal
    return replace(report, expected=_holds(case.expect, report)) if case.expect and is_judged else report


def failed(path: str, error: XcheckError) -> Report:
    return Report(path=path, verdict="error", error=str(error).replace(f"{Path.cwd()}/", ""))


def _frameworks(case: Case) -> list[tuple[str, ...]]:
    found = [frameworks_of(side.model) for side in (case.reference, case.port) if side]
    if case.spec:
        from xcheck.spec.sides import frameworks_in

        names = frameworks_in(case.spec)
        found += [(name,) for name in (names[:1] if case.port else names) if name != "numpy"]
    return found


def _check_spec(case: Case, pool: Pool, wishes: Wishes) -> Report:
    from xcheck.spec.checking import check_spec

    if wishes.export or wishes.show_map:
        raise XcheckError("--export and --show-map need a case with a `port`")
    assert case.spec
    return check_spec(case.path, case.spec, pool, wishes)


def _check_models(case: Case, pool: Pool, wishes: Wishes) -> Report:
    from xcheck.engine.models import Comparison, Options
    from xcheck.engine.runs import both
    from xcheck.report.models import report_on

    assert case.port
    port = case.port
    given: Mapping[str, object] = {}
    if case.spec:
        from xcheck.spec.sides import open_reference

        spec = case.spec
        (reference, inputs, given, layout), side = both(
            lambda: open_reference(spec, pool),
            lambda: _worker(pool, port).open("the port", port.model),
            at_once=True,
        )
        label = "the spec"
    else:
        assert case.reference and case.inputs
        theirs = case.reference
        reference, side = both(
            lambda: _worker(pool, theirs).open("the reference", theirs.model),
            lambda: _worker(pool, port).open("the port", port.model),
            at_once=True,
        )
        inputs, layout, label = (
            _inputs(case.inputs, _worker(pool, theirs)),
            theirs.layout,
            _label(theirs.model),
        )
    options = Options(case.weights == "copy", case.weight_map, (layout, port.layout), is_remote=True)
    comparison = Comparison((reference, side), inputs, options, given)  # type: ignore[arg-type]
    return report_on(comparison, case.path, wishes, (label, _label(port.model)))


def _worker(pool: Pool, side: SideSource) -> Worker:
    return pool.worker(frameworks_of(side.model))


def _inputs(source: Source, worker: Worker) -> Inputs:
    if source.name or source.file is None:
        inputs: Inputs = worker.ask("inputs", source)
        return inputs
    arrays = read_arrays(source.file)
    if len(arrays) == 1 or all(name.startswith("arr_") for name in arrays):
        return Inputs(tuple(arrays.values()))
    return Inputs((), arrays)


def _label(source: Source) -> str:
    place = source.file.name if source.file else source.module
    return f"{place}:{source.name}" if source.name not in (None, "build") else str(place)


def _holds(expect: Expect, report: Report) -> bool:
    if not report.findings:
        return False
    first = report.findings[0]
    is_there = expect.diverges in (None, first.tensor) or first.tensor.startswith(f"{expect.diverges}.")
    return is_there and (expect.cause is None or (expect.cause == first.cause and first.confirmed))
