"""Waiting for changes. Events only wake the loop; the files' stamps decide."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import watchfiles

from xcheck.batch import Checker, Loaders
from xcheck.report.data import Report, exit_status
from xcheck.report.paths import shortened
from xcheck.watching.keeping import KeepingPool
from xcheck.watching.session import Session, await_quiet, say

_STEP_MS, _POLL_MS = 10, 500
_MOST_NAMES = 3


def watch(
    loaders: Callable[[], Loaders],
    checker: Checker,
    timeout: float,
    write: Callable[[list[Report]], None],
    outputs: Sequence[Path],
    paths: Sequence[Path],
) -> int:
    """Runs until it is interrupted, and returns the last status.

    `write` writes the files in `outputs`. Every case is taken to depend on `paths`.
    """
    status = 130
    own = {os.path.realpath(file) for file in (*outputs, Path("/dev/stdout"), Path("/dev/stderr"))}
    with suppress(KeyboardInterrupt), KeepingPool(timeout, paths) as pool:
        session = Session(pool, loaders, checker, own)
        while True:
            start = time.perf_counter()
            session.refresh()
            status = exit_status(session.reports())
            write(session.reports())
            say(f"\nchecked in {time.perf_counter() - start:.1f} s; watching for changes (Ctrl-C ends it)")
            names = sorted({shortened(os.path.abspath(file)) for file in _next_change(session)})
            more = f" and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else ""
            say(f"\n{time.strftime('%X')} changed: {', '.join(names[:_MOST_NAMES])}{more}\n")
    return status


def _next_change(session: Session) -> set[str]:
    while not (changed := session.changed()):
        try:
            for _ in watchfiles.watch(
                *session.folders(),
                watch_filter=None,
                debounce=_POLL_MS,
                step=_STEP_MS,
                rust_timeout=_POLL_MS,
                yield_on_timeout=True,
                recursive=False,
                ignore_permission_denied=True,
            ):
                if session.changed():
                    break
        except OSError:  # A folder has just gone, or the system has no watches left.
            time.sleep(_POLL_MS / 1000)
    await_quiet(changed)
    return changed
