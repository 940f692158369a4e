"""Judging what the optimizers did with the same weights and the same gradient."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from xcheck.engine.measure import FAULT_SCORE, UNIT, distance, norm, ratio
from xcheck.tape.data import Array, Shape
from xcheck.training.bridge import Bridge
from xcheck.training.lockstep import Arrays, Moment
from xcheck.training.traces import Trace, Tracer

_FLOOR = 6e-5
"""Of a change: Adam's bias correction magnifies a unit of rounding by 1 / (1 - 0.999)."""
_CLIP_SLACK = 1e-6
"""What PyTorch adds to the norm when it clips."""
_NEVER_CLIPPED = 0.05
_FEW = 0.01
"""So small a share of a probe's elements may differ because two terms cancel in them."""
_TRACED_AFTER = 32


@dataclass(frozen=True)
class Gap:
    """Where one of the port's tensors first changed otherwise than the reference's."""

    step: int
    name: str
    error: float
    rounding: float
    factor: float | None
    """The port's change is this many times the reference's, if it is a multiple."""
    share: float
    """The difference of the changes is this many times the weight; NaN if it is no multiple."""
    is_broken: bool


@dataclass(frozen=True)
class Outliers:
    """A few elements of a tensor that changed otherwise. They are a gap unless rounding explains them."""

    gap: Gap
    places: Array
    wanted: Array
    got: Array

    def are_rounding(self, jittered: Array) -> bool:
        """`jittered` is the port's change of that tensor when its gradients are off by rounding."""
        noise = abs(jittered.reshape(-1)[self.places] - self.got)
        return bool(((abs(self.got - self.wanted) <= FAULT_SCORE * noise) & np.isfinite(noise)).all())


@dataclass
class Updates:
    """What a run has shown so far. With `by_element`, every scale within a tensor counts alike."""

    bridge: Bridge
    by_element: bool = False
    gaps: dict[str, Gap] = field(default_factory=dict)
    outliers: list[Outliers] = field(default_factory=list)
    moved: tuple[set[str], set[str]] = field(default_factory=lambda: (set(), set()))
    """Each side's own tensors that ever changed."""
    graded: tuple[set[str], set[str]] = field(default_factory=lambda: (set(), set()))
    """Those that ever got a gradient."""
    count: int = 0
    expected: Arrays = field(default_factory=dict)
    """The reference's last change, in the port's tensors."""
    tracers: list[Tracer] = field(default_factory=list)
    _peaks: dict[str, Array] = field(default_factory=dict)

    @property
    def learned(self) -> list[set[str]]:
        return [moved & graded for moved, graded in zip(self.moved, self.graded, strict=True)]

    def add(self, theirs: Moment, ours: Moment, skipped: Iterable[str] = ()) -> None:
        """`skipped` are buffers of the port that are judged elsewhere."""
        moments, changes = (theirs, ours), (theirs.changes(), ours.changes())
        for moment, change, moved, graded in zip(moments, changes, self.moved, self.graded, strict=True):
            moved.update(name for name in change.keys() - moved if change[name].any())
            graded.update(moment.given)
        self._trace(moments)
        expected = self.expected = self.bridge.values(changes[0])
        total = joint_norm(theirs.given.values())
        floor = _FLOOR + min(ratio(_CLIP_SLACK, total), 1e-3) / FAULT_SCORE
        floor += clip_error(x.shape for x in ours.given.values()) * (total > _NEVER_CLIPPED)
        for name in expected.keys() & changes[1].keys() - self.gaps.keys() - set(skipped):
            wanted, got, weight = expected[name], changes[1][name], ours.before[name]
            judge = self._judge_elements if self.by_element and name in self.graded[1] else self._judge_whole
            judge(name, wanted.ravel(), got.ravel(), weight.ravel(), floor)
        self.count += 1

    def traces(self) -> list[Trace]:
        return [tracer.trace() for tracer in self.tracers]

    def first(self, names: Iterable[str]) -> Gap | None:
        """The earliest of these tensors' gaps, and then the clearest."""
        found = (self.gaps[name] for name in names if name in self.gaps)
        return min(found, key=lambda gap: (gap.step, -ratio(gap.error, gap.rounding)), default=None)

    def _judge_whole(self, name: str, wanted: Array, got: Array, weight: Array, floor: float) -> None:
        gap, length = distance(wanted, got), norm(wanted)
        allowed = max(UNIT * (norm(weight) + length), floor * length)
        if not gap <= FAULT_SCORE * allowed < np.inf:
            error, rounding = (ratio(x, length or norm(got)) for x in (gap, allowed))
            self.gaps[name] = self._gap(name, wanted, got, weight, error, rounding)

    def _judge_elements(self, name: str, wanted: Array, got: Array, weight: Array, floor: float) -> None:
        # Momentum may cancel to nothing, but carries the rounding of its largest value.
        size = self._peaks[name] = np.fmax(self._peaks.get(name, 0), abs(wanted))
        noise = np.maximum(UNIT * (abs(weight) + size), floor * size) + 1e-30
        wrong = np.flatnonzero(~(abs(got - wanted) < FAULT_SCORE * noise))
        wrong = wrong[np.isfinite(got[wrong]) | np.isfinite(wanted[wrong])]
        if not wrong.size:
            return
        scale = np.maximum(size[wrong], abs(got[wrong]))
        error, rounding = (
            float(np.median(x / scale)) for x in (abs(got[wrong] - wanted[wrong]), noise[wrong])
        )
        gap = self._gap(name, wanted, got, weight, np.inf if np.isnan(error) else error, rounding)
        if wrong.size > _FEW * wanted.size:
            self.gaps[name] = gap
        else:
            self.outliers.append(Outliers(gap, wrong, wanted[wrong], got[wrong]))

    def _gap(self, name: str, wanted: Array, got: Array, weight: Array, error: float, rounding: float) -> Gap:
        factor, share = _factor(wanted, got) if wanted.size > 1 else None, _factor(weight, got - wanted)
        return Gap(self.count, name, error, rounding, factor, share or np.nan, not np.isfinite(got).all())

    def _trace(self, moments: tuple[Moment, Moment]) -> None:
        if not self.tracers:
            self.tracers = [Tracer({name: x.shape for name, x in m.given.items()}) for m in moments]
        if not self.gaps or self.count < min(gap.step for gap in self.gaps.values()) + _TRACED_AFTER:
            for tracer, moment in zip(self.tracers, moments, strict=True):
                tracer.add(moment.before, moment.given, moment.turned.weights)


def clip_error(shapes: Iterable[Shape]) -> float:
    """PyTorch's float32 norm of 12 million elements is 4e-4 off, and so is every gradient that it clips."""
    return min(2e-11 * max(map(math.prod, shapes), default=0), 1e-3)


def _factor(wanted: Array, got: Array) -> float | None:
    with np.errstate(all="ignore"):
        factor = float(np.vdot(got, wanted) / np.vdot(wanted, wanted))
        return factor if distance(factor * wanted, got) < 1e-2 * norm(got) else None


def joint_norm(arrays: Iterable[Array]) -> float:
    return math.hypot(*map(norm, arrays))
