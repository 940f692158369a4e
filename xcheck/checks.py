"""Running a case: handing its sides to the engine."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace

from xcheck.case.data import Case, Expect
from xcheck.errors import XcheckError, reporting_memory
from xcheck.frameworks import adapters, require
from xcheck.outputs.writing import Output
from xcheck.progress import showing
from xcheck.report.data import Report
from xcheck.report.paths import shortened
from xcheck.sides import frameworks_in, open_reference, open_side, start_workers
from xcheck.tape.precision import PrecisionMode
from xcheck.workers.pool import Pool
from xcheck.workers.signs import frameworks_of


@dataclass(frozen=True)
class Wishes:
    """What a caller asks for beyond the verdict."""

    literal: bool = False
    show_code: bool = False
    show_map: bool = False
    page: bool = False
    """The report will be a page, which shows the weight map."""
    export: Output | None = None
    gates: bool = False
    """Also the sanity gates that take further runs."""
    attribute: bool = False
    """The output's attribution, even of one cause, and whatever it costs."""
    rounding: bool = True
    """Each side's error against float64, which costs a run of the whole model."""
    precision: tuple[PrecisionMode, ...] = ()
    """The modes whose cost is measured on every side. The verdict does not depend on them."""


def check(case: Case, pool: Pool, wishes: Wishes) -> Report:
    return guarded(case, pool, lambda: _check(case, pool, wishes), expects=not wishes.literal)


def guarded(case: Case, pool: Pool, job: Callable[[], Report], *, expects: bool) -> Report:
    """Never raises for the case's sake: a case that cannot be run has the verdict `error`."""
    try:
        with showing(case.path or "comparing"), reporting_memory():
            report = job()
    except XcheckError as error:
        report = failed(case.path, error)
    except Exception:
        report = Report(path=case.path, verdict="error", error=f"internal error\n{traceback.format_exc()}")
    pool.clear()
    is_judged = expects and report.verdict != "error"
    return replace(report, expected=_holds(case.expect, report)) if case.expect and is_judged else report


def _check(case: Case, pool: Pool, wishes: Wishes) -> Report:
    if not (case.port or case.spec):
        raise XcheckError("the case has no `port`\nhelp: add one, or use `xcheck record` and `xcheck verify`")
    if wishes.export and case.port:
        for name in frameworks_of(case.port.model):
            wishes.export.require(adapters()[name].exports)
    start_workers(case, pool)
    return _check_models(case, pool, wishes) if case.port else _check_spec(case, pool, wishes)


def failed(path: str, error: XcheckError) -> Report:
    return Report(path=path, verdict="error", error=shortened(str(error)))


def _check_spec(case: Case, pool: Pool, wishes: Wishes) -> Report:
    from xcheck.spec.checking import check_spec

    assert case.spec
    if wishes.export or wishes.show_map:
        raise XcheckError("--export and --show-map need a case with a `port`")
    names = frameworks_in(case.spec)
    if names == ["numpy"]:
        require(case.spec.plan.convention)
        raise XcheckError("there is nothing to compare the NumPy formulas with\nhelp: list more `frameworks`")
    return check_spec(case.path, case.spec, names if names[1:] else [*names, "numpy"], pool, wishes)


def _check_models(case: Case, pool: Pool, wishes: Wishes) -> Report:
    from xcheck.engine.runs import both
    from xcheck.report.models import Contest, report_on

    port = case.port
    assert port
    reference, ours = both(
        lambda: open_reference(case, pool), lambda: open_side("the port", port, pool), at_once=True
    )
    theirs, given = reference
    contest = Contest((theirs, ours), given, case.weights == "copy", case.weight_map, is_remote=True)
    return report_on(contest, case.path, wishes)


def _holds(expect: Expect, report: Report) -> bool:
    if not report.findings:
        return False
    first = report.findings[0]
    is_there = expect.diverges in (None, first.tensor) or first.tensor.startswith(f"{expect.diverges}.")
    return is_there and (expect.cause is None or (expect.cause == first.cause and first.confirmed))
