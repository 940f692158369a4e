"""Opening the sides of a case in their workers, with what they are to be given."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from xcheck.case.arrays import read_arrays
from xcheck.case.data import Case, SideSource, Source, Spec
from xcheck.errors import XcheckError
from xcheck.frameworks import adapters, can_build
from xcheck.tape.data import Array
from xcheck.tape.precision import PrecisionMode
from xcheck.tape.protocol import Inputs, Side
from xcheck.tape.training import Trainer
from xcheck.training.course import Course
from xcheck.workers.pool import Pool, Worker
from xcheck.workers.proxy import Proxy
from xcheck.workers.signs import frameworks_of


@dataclass(frozen=True)
class Opened:
    side: Proxy
    label: str
    layout: str | None = None
    trainer: Trainer | None = None
    precision: tuple[PrecisionMode, ...] = ()


@dataclass(frozen=True)
class Given:
    """In the reference's layout."""

    inputs: Inputs
    weights: Mapping[str, Array] = field(default_factory=dict)
    """They replace the reference's own."""
    course: Course | None = None


def start_workers(case: Case, pool: Pool) -> None:
    """Their imports overlap with each other's, and with the engine's."""
    for side in filter(None, (case.reference, case.port)):
        _worker(pool, side)
    if case.spec:
        names = frameworks_in(case.spec)
        for name in names[:1] if case.port else names:
            if name != "numpy":  # The formulas run in this process.
                pool.worker((name,), case.spec.device)


def frameworks_in(spec: Spec) -> list[str]:
    """The reference first. The NumPy formulas stand in for one that does not take part."""
    names = spec.frameworks or [
        name for name in adapters() if not why_left_out(spec, name) or name in spec.literal
    ]
    reference = spec.plan.convention if spec.plan.convention in names else "numpy"
    return list(dict.fromkeys([reference, *names]))


def why_left_out(spec: Spec, framework: str) -> str | None:
    """Why a framework takes no part in a spec unless the spec names it."""
    if not can_build(framework):
        return "is not installed"
    return "runs on the CPU only" if framework == "onnx" and spec.device != "cpu" else None


def open_side(who: str, source: SideSource, pool: Pool) -> Opened:
    side = _worker(pool, source).open(who, source.model)
    trainer = side.trainer(source.step) if source.step else None
    return Opened(side, _label(source.model), source.layout, trainer, source.precision)


def why_absent(source: SideSource, pool: Pool) -> str | None:
    """Why the side's framework cannot be started here, if it cannot."""
    try:
        _worker(pool, source).ready()
    except XcheckError as error:
        return str(error)
    return None


def open_reference(case: Case, pool: Pool) -> tuple[Opened, Given]:
    if case.spec:
        from xcheck.spec.sides import as_reference

        return as_reference(case.spec, pool, frameworks_in(case.spec)[0])
    assert case.reference
    opened, worker = open_side("the reference", case.reference, pool), _worker(pool, case.reference)
    inputs = _inputs(case.inputs, worker) if case.inputs else _drawn(opened.side)
    for source in case.further_inputs:
        inputs = inputs.followed_by(_inputs(source, worker))
    targets = _inputs(case.targets, worker) if case.targets else Inputs()
    return opened, Given(inputs, course=Course.repeating(inputs, targets, case.steps) if case.steps else None)


def _drawn(side: Side) -> Inputs:
    """Normal values in the shapes that a model declares. Only the batch size may be open."""
    shapes = side.about().input_shapes
    if not shapes or any(len(shape) < 2 or None in shape[1:] for shape in shapes):
        raise XcheckError("the reference does not declare the shapes of its inputs\nhelp: give --inputs")
    draw = np.random.default_rng(0).standard_normal
    return Inputs(tuple(draw([size or 2 for size in shape], np.float32) for shape in shapes))


def _worker(pool: Pool, side: SideSource) -> Worker:
    return pool.worker(frameworks_of(side.model), side.device, side.python)


def _inputs(source: Source, worker: Worker) -> Inputs:
    if source.name or source.file is None:
        return worker.inputs(source)
    arrays = read_arrays(source.file)
    if len(arrays) == 1 or all(name.startswith("arr_") for name in arrays):
        return Inputs(tuple(arrays.values()))
    return Inputs((), arrays)


def _label(source: Source) -> str:
    place = source.file.name if source.file else source.module
    return f"{place}:{source.name}" if source.name not in (None, "build") else str(place)
