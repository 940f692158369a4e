"""The Python interface."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from xcheck.case.data import ChannelLayout, WeightsMode
from xcheck.case.load import load_case
from xcheck.checks import Wishes, check
from xcheck.errors import XcheckError, reporting_memory
from xcheck.frameworks import adapters
from xcheck.outputs.kinds import EXPORT
from xcheck.outputs.reads import files_of_sources
from xcheck.outputs.writing import Output
from xcheck.precision.modes import modes_of
from xcheck.progress import showing
from xcheck.report.data import Report
from xcheck.report.models import Contest, report_on
from xcheck.sides import Given, Opened
from xcheck.tape.precision import PrecisionMode
from xcheck.training.course import STEPS, Course
from xcheck.workers.opening import inputs_of, targets_of
from xcheck.workers.pool import TIMEOUT, Pool
from xcheck.workers.proxy import open_here


@reporting_memory()
def compare(
    reference: object,
    port: object,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    weights: WeightsMode = "keep",
    map: Mapping[str, str] | None = None,
    layouts: tuple[ChannelLayout | None, ChannelLayout | None] = (None, None),
    step: tuple[object, object] | None = None,
    targets: Any = None,
    steps: int | None = None,
    precision: str | Sequence[str] = (),
    precisions: tuple[str | Sequence[str], str | Sequence[str]] = ((), ()),
    show_map: bool = False,
    gates: bool = False,
    export: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> Report:
    """Compare two live models or functions, or model files, in this process. Neither is changed.

    `inputs` and `kwargs` are the models' arguments, in the reference's layout. `step` holds each side's
    `make_step`, to compare `steps` training steps on the inputs and `targets`. `precision` names the modes
    whose cost is measured on both sides, and `precisions` those that each side is meant to run in. With
    `force`, `export` may replace a file that is no earlier export. Raises `XcheckError` if the comparison
    cannot be made.
    """
    if weights not in ("copy", "keep"):
        raise XcheckError(f"`weights` is {weights!r}; expected 'copy' or 'keep'")
    if len(layouts) != 2 or not set(layouts) <= {None, "channels_first", "channels_last"}:
        raise XcheckError(
            f"`layouts` is {layouts!r}; expected two of 'channels_first', 'channels_last' and None"
        )
    if step is None and (targets is not None or steps is not None):
        raise XcheckError("`targets` and `steps` need `step`, the two functions that make a training step")
    if step is not None and (not isinstance(step, tuple | list) or len(step) != 2):
        raise XcheckError("`step` must be a pair: the reference's `make_step`, and the port's")
    if not isinstance(precisions, tuple | list) or len(precisions) != 2:
        raise XcheckError("`precisions` must be a pair: the reference's modes, and the port's")
    modes, stated = modes_of(precision), [modes_of(each or ()) for each in precisions]
    names, makers = ("the reference", "the port"), step or (None, None)
    theirs, ours = (
        _opened(*each) for each in zip(names, (reference, port), layouts, makers, stated, strict=True)
    )
    arguments = inputs_of(*inputs, **(kwargs or {}))
    labels = targets_of(targets)
    course = Course.repeating(arguments, labels, STEPS if steps is None else steps) if step else None
    contest = Contest((theirs, ours), Given(arguments, course=course), weights == "copy", map or {})
    file = None
    if export is not None:
        file = Output(Path(export), EXPORT, force, partial(_reads, Path(export), reference, port))
        file.require(adapters()[ours.side.about().framework].exports)
    with showing("comparing"):
        return report_on(contest, "", Wishes(show_map=show_map, gates=gates, export=file, precision=modes))


def _reads(export: Path, *models: object) -> Iterator[Path]:
    """The model files, and `export` itself if this process has imported it."""
    paths = (os.fspath(model) for model in models if isinstance(model, str | os.PathLike))
    yield from files_of_sources(paths, Path.cwd())
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    real = export.resolve()
    namesakes = (Path(file) for file in files if isinstance(file, str) and file.endswith(real.name))
    yield from (file for file in namesakes if file.resolve() == real)


def _opened(
    who: str, model: object, layout: str | None, make_step: object, modes: tuple[PrecisionMode, ...]
) -> Opened:
    side = open_here(who, model)
    return Opened(side, who, layout, None if make_step is None else side.trainer(make_step), modes)


def assert_equivalent(reference: object, port: object, *inputs: Any, **options: Any) -> Report:
    """`compare`, raising `AssertionError` with the report unless the verdict is `equivalent`."""
    __tracebackhide__ = True
    report = compare(reference, port, *inputs, **options)
    if report.verdict != "equivalent":
        raise AssertionError(str(report))
    return report


@reporting_memory()
def run(
    case: str | os.PathLike[str],
    *,
    literal: bool = False,
    show_code: bool = False,
    gates: bool = False,
    precision: str | Sequence[str] = (),
    timeout: float = TIMEOUT,
) -> Report:
    """Check a case file, in worker processes. Raises `XcheckError` if the file is no valid case."""
    wishes = Wishes(literal=literal, show_code=show_code, gates=gates, precision=modes_of(precision))
    loaded = load_case(os.fspath(case))
    with Pool(timeout) as pool:
        return check(loaded, pool, wishes)
