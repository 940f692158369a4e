"""From the changes that differ to findings: what is trained at all, and then how."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from xcheck.causes import learning
from xcheck.causes.precision import NON_FINITE
from xcheck.causes.registry import Diagnosis
from xcheck.causes.statistics import AVERAGE_DECAY
from xcheck.causes.updates import ids, schedules
from xcheck.causes.updates.faint import other_decay
from xcheck.causes.updates.rules import Observed, diagnose_update
from xcheck.engine.tally import Tally, listed
from xcheck.report.data import Finding, Phase
from xcheck.training.bridge import Bridge
from xcheck.training.ladder import LOUD_STEPS
from xcheck.training.lockstep import Lockstep
from xcheck.training.runs import RealRun
from xcheck.training.taped import Taped
from xcheck.training.updates import Gap, Updates, clip_error
from xcheck.training.warmup import LARGE

_FAINT = 5e-3
"""An unexplained gap below this may be the rounding of a beta that is very close to 1."""
_FITTED = 1e-5
"""A fit cannot follow clipping that is rounded by more than this."""
_PROBE = "made-up gradients and weights"
_UNEXPLAINED = Diagnosis(
    summary="the same weights and the same gradient are updated differently", fix=None, confirmed=False
)


@dataclass(frozen=True)
class Blame:
    lockstep: Lockstep
    tapes: tuple[Taped, Taped]
    real: RealRun
    probe: Updates | None
    tally: Tally

    @property
    def bridge(self) -> Bridge:
        return self.lockstep.bridge

    def report(self) -> None:
        runs = [run for run in (self.real.updates, self.probe) if run]
        left = {name for run in runs for name in run.gaps}
        for names, phase, cause, diagnosis in self._structural():
            if names and diagnosis:
                gap = self.real.updates.first(names)
                self.add(phase, gap.step if gap else 0, names, cause, diagnosis, gap)
            left -= set(names)
        trained = [
            name for name in self.bridge.shapes if name in left and name in self.real.updates.graded[1]
        ]
        if trained:
            self._report_optimizer(trained)
        if self.probe and not any(finding.phase == "update" for finding, _ in self.tally.findings):
            self._report_faint_decay(self.probe, self.probe.count)
        # An average of the weights follows a wrong update, so it is judged only where there is none.
        averages = [name for name in self.bridge.shapes if name in left and name not in trained]
        # A tiny rate leaves it where it is, so only the probe may show its decay.
        for run in runs:
            if not run.first(trained) and (gap := run.first(averages)):
                self._report_average(run, gap, averages)
                break

    def report_warm_up(self, updates: Updates) -> None:
        """What only the warm-up probe shows."""
        names = [name for name in self.bridge.shapes if name in updates.gaps]
        gap = updates.first(names)
        if gap and gap.step >= len(LARGE) and gap.factor and abs(gap.factor - 1) > gap.rounding:
            self.add(
                "update",
                gap.step,
                names,
                ids.SCHEDULE,
                schedules.by_factor(gap.step, gap.factor),
                gap,
                _PROBE,
            )
        elif not self._report_faint_decay(updates, gap.step + 1 if gap else updates.count) and gap:
            large = "the updates differ once a weight is large, as when only one side clamps or constrains it"
            diagnosis = replace(_UNEXPLAINED, summary=large) if gap.step < len(LARGE) else _UNEXPLAINED
            self.add("update", gap.step, names, None, diagnosis, gap, _PROBE)

    def add(
        self,
        phase: Phase,
        step: int,
        names: Sequence[str],
        cause: str | None,
        diagnosis: Diagnosis,
        gap: Gap | None = None,
        probe: str | None = None,
    ) -> None:
        theirs, ours = (t.step.crossings[:1] if phase == "gradient" else t.step.updates for t in self.tapes)
        tensor = gap.name if gap else names[0]
        finding = Finding(
            side=self.tapes[1].run.name,
            phase=phase,
            step=step,
            tensor=tensor,
            lines=ours,
            cause=cause,
            confirmed=diagnosis.confirmed,
            fix=diagnosis.fix,
            summary=diagnosis.summary,
            reference_tensor=next(iter(self.bridge.map.sources(tensor)), None),
            reference_lines=theirs,
            error=gap.error if gap else None,
            rounding=gap.rounding if gap else None,
            probe=probe,
            places=tuple(names),
        )
        self.tally.findings.append((finding, None))

    def _structural(self) -> Iterator[tuple[list[str], Phase, str, Diagnosis | None]]:
        """Differences in which tensors learn. Without a diagnosis, an earlier finding explains them."""
        bridge, updates, own = self.bridge, self.real.updates, self.tapes[1].run.own
        # A gradient that is truly zero, as a bias's before a norm, moves nothing in the real run.
        moved = [
            own | (self.probe.moved[side] if self.probe else set()) for side, own in enumerate(updates.moved)
        ]
        graded = updates.graded
        learned = [moved[side] & graded[side] for side in (0, 1)]
        targets = [name for name in bridge.shapes if name in bridge.map.targets and own[name].parameter]
        follows = {name for name in targets if learned[0].intersection(bridge.map.sources(name))}
        gradients = self.real.first_gradients
        spare = [
            n
            for n in targets
            if n in learned[1] and n in gradients and gradients[n][bridge.uncovered(n)].any()
        ]
        doubled = {s: n for s, n in self.lockstep.doubles.items() if self._is_doubled(n)}
        diagnosis = learning.trains_both("port", [*spare, *doubled])
        yield [*spare, *doubled.values()], "update", learning.REDUNDANT_BIAS, diagnosis
        summed = [name for name in targets if name in updates.gaps and bridge.is_sum(name, learned[0])]
        yield summed, "update", learning.REDUNDANT_BIAS, learning.trains_both("reference", summed)
        copies = bridge.untied(learned[0], learned[1])
        yield copies, "gradient", learning.UNTIED, learning.untied(copies)
        frozen = [
            name for name in targets if name in follows and name in updates.gaps and name not in moved[1]
        ]
        extra = [
            n
            for n in targets
            if n in learned[1] and n not in follows and n not in spare and n in updates.gaps
        ]
        for names, who, side in ((frozen, "port", 1), (extra, "reference", 0)):
            held = names if side else [source for name in names for source in bridge.map.sources(name)]
            has_gradient = bool(graded[side].intersection(held))
            is_explained = any(finding.phase != "state" for finding, _ in self.tally.findings)
            # A stopped gradient, or an unused layer, has its finding.
            found = learning.frozen(who, held) if has_gradient or not is_explained else None
            yield names, "update" if has_gradient else "gradient", learning.FROZEN, found

    def _is_doubled(self, name: str) -> bool:
        gaps = self.real.updates.gaps
        is_alone = gaps.keys() <= set(self.lockstep.doubles.values())
        return name in gaps and (is_alone or abs((gaps[name].factor or 0) - 2) < 0.02)

    def _report_optimizer(self, names: list[str]) -> None:
        real = self.real.updates.first(names)
        probed = self.probe.first(names) if self.probe else None
        if not (gap := real or probed):
            return
        if real and real.is_broken:
            summary = "the update makes NaN or infinity of a finite gradient, and the reference's does not"
            self.add("update", real.step, names, NON_FINITE, Diagnosis(summary=summary, fix=None), real)
            return
        found = self._diagnose()
        if self.tally.findings and found and not (found := [x for x in found if x[0] != learning.FROZEN]):
            return  # A frozen tensor has its finding.
        if not found and any(finding.cause == learning.FROZEN for finding, _ in self.tally.findings):
            return  # A further gradient changes the norm by which all are clipped.
        found = found or self._decay_alone(names)
        if not any(d.confirmed for _, d in found) and max(g.error for g in (real, probed) if g) < _FAINT:
            figures = f"{gap.error:.0e} where rounding explains {gap.rounding:.0e}"
            words = f"the update of {listed(names)} differs faintly at step {gap.step}"
            words += f"{'' if real else ' of the probe'}, by {figures}"
            self.tally.doubts.append(f"{words}, for no known cause")
            return
        for cause, diagnosis in found or [(None, _UNEXPLAINED)]:
            # A repeated batch can hide a smooth setting for some steps, but not a clip or a clamp.
            steps = [
                each.step for each in (real, probed if cause not in (None, ids.CLIPPING) else None) if each
            ]
            step = min(steps, default=0)
            self.add("update", step, names, cause, diagnosis, gap, None if real else _PROBE)

    def _report_faint_decay(self, probe: Updates, steps: int) -> bool:
        theirs, ours = (trace.first(steps) for trace in probe.traces())
        if found := other_decay(theirs, ours, {name: self.bridge.map.sources(name) for name in ours.shapes}):
            cause, diagnosis, step, names = found
            self.add("update", step, names, cause, diagnosis, probe=_PROBE)
        return bool(found)

    def _diagnose(self) -> Sequence[tuple[str | None, Diagnosis]]:
        if not self.probe:
            return []
        # A scalar is often clamped, which no formula has; if it agrees, it is left out.
        idle = {name for name, shape in self.bridge.shapes.items() if np.prod(shape) == 1}
        idle = idle - self.real.updates.gaps.keys() if self.real.updates.graded[1] - idle else set()
        unused = {source for name in idle for source in self.bridge.map.sources(name)}, idle
        sides = zip(self.tapes, self.real.updates.traces(), self.probe.traces(), unused, strict=True)
        theirs, ours = (
            Observed(taped.run.about.framework, real.without(names), probe.without(names))
            for taped, real, probe, names in sides
        )
        sources = {name: self.bridge.map.sources(name) for name in ours.real.shapes}
        found = diagnose_update(theirs, ours, sources)
        if not found and clip_error(ours.real.shapes.values()) > _FITTED:
            quiet = (replace(x, ladder=x.ladder.first(-LOUD_STEPS)) for x in (theirs, ours))
            found = diagnose_update(next(quiet), next(quiet), sources)
        return found

    def _decay_alone(self, names: list[str]) -> Sequence[tuple[str | None, Diagnosis]]:
        """A few tensors differ by just the share that the decay takes from the others."""
        gaps = [self.real.updates.gaps.get(name) for name in names]
        if not (self.probe and gaps[0]) or len(names) == len(self.real.updates.graded[1]):
            return []
        trace, step = self.probe.traces()[1], gaps[0].step
        is_idle = ~trace.gradients.any(0) & (trace.weights[0] != 0)
        shares = trace.changes[step : step + 1, is_idle] / trace.weights[step : step + 1, is_idle]
        usual = -np.median(shares[shares < 0]) if (shares < 0).any() else np.nan
        if not all(gap and gap.step == step and abs(abs(gap.share) / usual - 1) < 0.01 for gap in gaps):
            return []
        who = "port" if gaps[0].share < 0 else "reference"
        fix = "exclude them from the decay" if who == "port" else "decay them too"
        return [(ids.SCOPE, Diagnosis(summary=f"only the {who} decays {listed(names)}", fix=fix))]

    def _report_average(self, run: Updates, gap: Gap, names: list[str]) -> None:
        """Tensors that change without a gradient, and not from the batch."""
        moved = run.moved
        if gap.name not in moved[1] or moved[0].isdisjoint(self.bridge.map.sources(gap.name)):
            if any(finding.phase == "forward" for finding, _ in self.tally.findings):
                return
            who = "reference" if gap.name not in moved[1] else "port"
            cause, summary, fix = None, f"only the {who} updates this in a step", None
        elif gap.factor:
            cause, fix = AVERAGE_DECAY, f"divide the share that is new by {gap.factor:.3g}"
            summary = f"the port's average moves {gap.factor:.3g} times as far as the reference's"
        else:
            cause, summary, fix = None, "it changes otherwise, though every update agrees", None
        self.add(
            "update" if self.tapes[1].run.own[gap.name].parameter else "state",
            gap.step,
            names,
            cause,
            Diagnosis(summary=summary, fix=fix, confirmed=bool(cause)),
            gap,
            _PROBE if run is self.probe else None,
        )
