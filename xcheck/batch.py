"""Many cases in one call, with one set of workers. A failing case never stops the others."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeAlias

from xcheck.case.data import Case
from xcheck.checks import failed
from xcheck.errors import XcheckError, reporting_memory
from xcheck.progress import showing
from xcheck.report.data import Report
from xcheck.workers.pool import Pool

Checker: TypeAlias = Callable[[Case, Pool], Report]
"""Never raises for the case's sake."""
Loader: TypeAlias = Callable[[str], Case]
Loaders: TypeAlias = Sequence[tuple[str, Loader]]


def check_all(loaders: Loaders, checker: Checker, timeout: float) -> tuple[list[Report], bool]:
    """Print each report as it comes; return them all, and whether the user interrupted."""
    reports: list[Report] = []
    try:
        with Pool(timeout) as pool:
            for path, load in loaders:
                reports.append(check_one(path, load, checker, pool))
                show(reports[-1], is_first=len(reports) == 1)
    except KeyboardInterrupt:
        unfinished = [
            Report(path=path, verdict="error", error="interrupted") for path, _ in loaders[len(reports) :]
        ]
        return reports + unfinished, True
    summarise(reports)
    return reports, False


def check_one(path: str, load: Loader, checker: Checker, pool: Pool) -> Report:
    with showing(path or "comparing"):
        try:
            with reporting_memory():
                case = load(path)
        except XcheckError as error:
            return failed(path, error)
        return checker(case, pool)


def summarise(reports: Sequence[Report]) -> None:
    if len(reports) > 1:
        counts = Counter("as expected" if report.expected else report.verdict for report in reports)
        words = ", ".join(f"{count} {word}" for word, count in counts.items())
        print(f"\n{len(reports)} cases: {words}", flush=True)


def show(report: Report, *, is_first: bool) -> None:
    from rich.console import Console

    console = Console(stderr=report.verdict == "error", soft_wrap=True)
    console.line(not is_first)
    console.print(report)
