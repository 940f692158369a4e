"""Running a case: choosing its sides, and handing them to the engine."""

import traceback
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from xcheck.case.arrays import read_arrays
from xcheck.case.data import Case, Expect, SideSource, Source, Spec
from xcheck.errors import XcheckError
from xcheck.frameworks import adapters, is_installed, require
from xcheck.report.data import Report
from xcheck.report.paths import shortened
from xcheck.tape.data import Array
from xcheck.tape.protocol import Inputs, Side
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


@dataclass(frozen=True)
class _Reference:
    side: Side
    inputs: Inputs
    layout: str | None
    label: str
    weights: Mapping[str, Array]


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
    return Report(path=path, verdict="error", error=shortened(str(error)))


def _frameworks(case: Case) -> list[tuple[str, ...]]:
    names = _frameworks_in(case.spec)[: 1 if case.port else None] if case.spec else []
    found = [frameworks_of(side.model) for side in (case.reference, case.port) if side]
    return found + [(name,) for name in names if name != "numpy"]


def _frameworks_in(spec: Spec) -> list[str]:
    """The reference first. The NumPy formulas stand in for one that does not take part."""
    names = spec.frameworks or [name for name in adapters() if is_installed(name) or name in spec.literal]
    reference = spec.plan.convention if spec.plan.convention in names else "numpy"
    return list(dict.fromkeys([reference, *names]))


def _check_spec(case: Case, pool: Pool, wishes: Wishes) -> Report:
    from xcheck.spec.checking import check_spec

    assert case.spec
    if wishes.export or wishes.show_map:
        raise XcheckError("--export and --show-map need a case with a `port`")
    names = _frameworks_in(case.spec)
    if names == ["numpy"]:
        require(case.spec.plan.convention)
        raise XcheckError("there is nothing to compare the NumPy formulas with\nhelp: list more `frameworks`")
    return check_spec(case.path, case.spec, names if names[1:] else [*names, "numpy"], pool, wishes)


def _check_models(case: Case, pool: Pool, wishes: Wishes) -> Report:
    from xcheck.engine.models import Comparison, Options
    from xcheck.engine.runs import both
    from xcheck.report.models import report_on

    port = case.port
    assert port
    theirs, ours = both(
        lambda: _reference(case, pool), lambda: _worker(pool, port).open("the port", port.model), at_once=True
    )
    options = Options(case.weights == "copy", case.weight_map, (theirs.layout, port.layout), is_remote=True)
    comparison = Comparison((theirs.side, ours), theirs.inputs, options, theirs.weights)
    return report_on(comparison, case.path, wishes, (theirs.label, _label(port.model)))


def _reference(case: Case, pool: Pool) -> _Reference:
    if case.spec:
        from xcheck.spec.sides import open_reference

        built, layout = open_reference(case.spec, pool, _frameworks_in(case.spec)[0])
        return _Reference(built.side, built.inputs, layout, "the spec", built.weights)
    assert case.reference
    worker = _worker(pool, case.reference)
    side = worker.open("the reference", case.reference.model)
    inputs = _inputs(case.inputs, worker) if case.inputs else _drawn(side)
    return _Reference(side, inputs, case.reference.layout, _label(case.reference.model), {})


def _drawn(side: Side) -> Inputs:
    """Normal values in the shapes that a model declares. Only the batch size may be open."""
    shapes = side.about().input_shapes
    if not shapes or any(len(shape) < 2 or None in shape[1:] for shape in shapes):
        raise XcheckError("the reference does not declare the shapes of its inputs\nhelp: give --inputs")
    draw = np.random.default_rng(0).standard_normal
    return Inputs(tuple(draw([size or 2 for size in shape], np.float32) for shape in shapes))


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
