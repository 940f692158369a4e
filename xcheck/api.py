"""The Python interface."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xcheck.case.data import ChannelLayout, WeightsMode
from xcheck.case.load import load_case
from xcheck.checks import Wishes, check
from xcheck.engine.models import Comparison, Options
from xcheck.errors import XcheckError
from xcheck.report.data import Report
from xcheck.report.models import report_on
from xcheck.workers.opening import inputs_of
from xcheck.workers.pool import TIMEOUT, Pool
from xcheck.workers.proxy import open_here


def compare(
    reference: object,
    port: object,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    weights: WeightsMode = "keep",
    map: Mapping[str, str] | None = None,
    layouts: tuple[ChannelLayout | None, ChannelLayout | None] = (None, None),
    show_map: bool = False,
    export: str | os.PathLike[str] | None = None,
) -> Report:
    """Compare two live models or functions, or model files, in this process. Neither is changed.

    `inputs` and `kwargs` are the models' arguments, in the reference's layout. Raises `XcheckError` if the
    comparison cannot be made.
    """
    if weights not in ("copy", "keep"):
        raise XcheckError(f"`weights` is {weights!r}; expected 'copy' or 'keep'")
    if len(layouts) != 2 or not set(layouts) <= {None, "channels_first", "channels_last"}:
        raise XcheckError(
            f"`layouts` is {layouts!r}; expected two of 'channels_first', 'channels_last' and None"
        )
    sides = open_here("the reference", reference), open_here("the port", port)
    options = Options(weights == "copy", map or {}, layouts)
    comparison = Comparison(sides, inputs_of(*inputs, **(kwargs or {})), options, {})
    wishes = Wishes(show_map=show_map, export=None if export is None else Path(export))
    return report_on(comparison, "", wishes, ("the reference", "the port"))


def assert_equivalent(reference: object, port: object, *inputs: Any, **options: Any) -> Report:
    """`compare`, raising `AssertionError` with the report unless the verdict is `equivalent`."""
    __tracebackhide__ = True
    report = compare(reference, port, *inputs, **options)
    if report.verdict != "equivalent":
        raise AssertionError(str(report))
    return report


def run(
    case: str | os.PathLike[str], *, literal: bool = False, show_code: bool = False, timeout: float = TIMEOUT
) -> Report:
    """Check a case file, in worker processes. Raises `XcheckError` if the file is no valid case."""
    loaded = load_case(os.fspath(case))
    with Pool(timeout) as pool:
        return check(loaded, pool, Wishes(literal=literal, show_code=show_code))
