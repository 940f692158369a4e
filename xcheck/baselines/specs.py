"""A spec keeps a recording for each framework, and each is verified like a user's model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from xcheck.baselines.changes import Maker
from xcheck.baselines.comparing import BASELINE, Verified, verify_side
from xcheck.baselines.data import Baseline, Recording
from xcheck.baselines.models import attempt, kind_of, record_model
from xcheck.baselines.referee import Referee
from xcheck.case.data import Spec
from xcheck.engine.runs import all_at_once
from xcheck.engine.tally import Tally, listed
from xcheck.errors import Raised, XcheckError
from xcheck.report.data import Finding
from xcheck.sides import Given, Opened, frameworks_in, why_left_out
from xcheck.spec.program import Program, write
from xcheck.spec.sides import Builder, course_of, file_of
from xcheck.workers.pool import Pool

T = TypeVar("T")


def record_spec(spec: Spec, pool: Pool) -> dict[str, Recording | Raised]:
    """The NumPy formulas are xcheck's own, and no upgrade changes them."""
    names = [name for name in frameworks_in(spec) if name != "numpy"] or ["numpy"]
    sides = _Sides(spec, pool)
    found = dict(zip(names, _each(sides.record, names), strict=True))
    for name, result in found.items():
        if isinstance(result, Raised) and name not in spec.literal:
            raise result
    if not any(isinstance(result, Recording) for result in found.values()):
        raise XcheckError("every framework raises, so there is nothing to record\nhelp: try `xcheck run`")
    return found


def verify_spec(
    spec: Spec, baseline: Baseline, pool: Pool, general: Tally
) -> tuple[list[Verified], dict[str, str]]:
    """Also returns the code that was run."""
    stored = [*baseline.sides, *baseline.raising]
    if added := [name for name in spec.frameworks or () if name not in (*stored, "numpy")]:
        raise XcheckError(
            f"the case has changed since its baseline was recorded: `frameworks` now has {listed(added)}\n"
            "help: undo the change, or run `xcheck record --update` in the environment that you trust"
        )
    wanted = [name for name in stored if name in (spec.frameworks or stored)]
    names = [name for name in wanted if not why_left_out(spec, name)]
    if not baseline.sides.keys() & set(names):
        raise XcheckError(f"the baseline holds {listed(baseline.sides)}, of which none can be run here")
    general.not_compared += [f"{name}, which {why}" for name in wanted if (why := why_left_out(spec, name))]
    lacking = (name for name in frameworks_in(spec) if name not in (*stored, "numpy"))
    general.not_compared += [f"{name}, which the baseline does not hold" for name in lacking]
    sides = _Sides(spec, pool)

    def verify(name: str) -> Verified | None:
        if name in baseline.sides:
            return sides.verify(name, baseline.sides[name])
        if isinstance(again := sides.record(name), Raised) and kind_of(again) == baseline.raising[name]:
            general.not_compared.append(f"{name}, which raises {kind_of(again)} as it did before")
        else:
            general.doubts.append(f"{name} no longer raises {baseline.raising[name]}")
        return None

    verified = list(filter(None, _each(verify, names)))
    return verified, {file_of(name): program.source for name, program in sides.programs.items()}


class _Sides:
    def __init__(self, spec: Spec, pool: Pool) -> None:
        self._spec, self._builder = spec, Builder(spec, pool)
        self.programs: dict[str, Program] = {}

    def record(self, name: str) -> Recording | Raised:
        return attempt(lambda: record_model(name, *self._open(name), varies=False, is_remote=name != "numpy"))

    def verify(self, name: str, recording: Recording) -> Verified:
        opened, given = self._open(name)
        verified = verify_side(name, Maker(recording), opened, "spec", is_remote=False)
        stored = {key: weight.value for key, weight in recording.weights.items()}
        # The formulas take the spec's weights, which another NumPy may draw otherwise.
        is_drawn = all(key in stored and np.array_equal(x, stored[key]) for key, x in given.weights.items())
        referee = Referee(self._builder, self.programs[name], recording, verified.runs, opened.trainer)
        for tally in verified.tallies:
            named = [(self._named(name, finding), segment) for finding, segment in tally.findings]
            tally.findings = [(referee.on(x) if is_drawn else x, segment) for x, segment in named]
        return verified

    def _open(self, name: str) -> tuple[Opened, Given]:
        program = self.programs[name] = write(self._spec.plan, name, self._spec.literal.get(name, {}))
        built = self._builder.build(program)
        trainer = self._builder.trainer(program) if program.trains and not program.skipped else None
        course = course_of(self._spec) if trainer else None
        return Opened(built.side, name, None, trainer, self._spec.precision), Given(
            built.inputs, built.weights, course
        )

    def _named(self, name: str, finding: Finding) -> Finding:
        """After the layer or the part of the training that its line belongs to."""
        program = self.programs[name]
        owners = {f"{file_of(name)}:{line}": owner for line, owner in program.layer_at.items()}
        finding = replace(finding, side=f"{name}-{BASELINE}" if finding.side == BASELINE else name)
        if (part := next((owners[line] for line in finding.lines if line in owners), None)) is None:
            return finding
        lines = program.plan.lines[part], *finding.lines
        return replace(finding, tensor=part, reference_tensor=part, lines=lines, places=())


def _each(job: Callable[[str], T], names: Sequence[str]) -> list[T]:
    return all_at_once(partial(job, name) for name in names)
