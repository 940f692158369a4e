"""Recording and verifying, as jobs that never raise. The workers start before the engine is imported."""

from contextlib import suppress
from pathlib import Path

from xcheck.case.data import Case
from xcheck.checks import guarded
from xcheck.errors import XcheckError
from xcheck.report.data import Report
from xcheck.report.paths import shortened
from xcheck.sides import start_workers
from xcheck.workers.pool import Pool


def record(case: Case, pool: Pool, baselines: Path, *, update: bool, force: bool = False) -> Report:
    """Unless it is an error, only the report's notes mean anything."""

    def job() -> Report:
        _start(case, pool)
        from xcheck.baselines.cases import record_case

        notes = record_case(case, pool, baselines, update=update, force=force)
        return Report(path=case.path, verdict="equivalent", notes=tuple(map(shortened, notes)))

    return guarded(case, pool, job, expects=False)


def verify(case: Case, pool: Pool, baselines: Path, *, rounding: bool = False) -> Report:
    """A case's `expect` speaks of its sides against each other, and not of a change."""

    def job() -> Report:
        _start(case, pool)
        from xcheck.baselines.cases import verify_case

        return verify_case(case, pool, baselines, rounding=rounding)

    return guarded(case, pool, job, expects=False)


def _start(case: Case, pool: Pool) -> None:
    with suppress(XcheckError):  # A framework that is missing may not be needed.
        start_workers(case, pool)
