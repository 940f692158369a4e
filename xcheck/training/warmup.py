"""A probe that follows a warm-up to its end, also past the case's last step.

BERT's first steps decay a weight by 1e-9 of itself, which float32 cannot store, and a warm-up to 1e-4 in
1,000 steps begins just like one to 5e-5 in 500. So the same weights and the same gradient are given again
and again: the change of a zero weight is then the learning rate, and that of a weight without a gradient
is the decay.

Its first steps also hold what the ladder lacks: a large weight, which shows a clamp or a constraint, and a
table's row whose gradient stops, which a sparse optimizer skips.
"""

import math
from collections.abc import Mapping

import numpy as np

from xcheck.tape.data import Array, Shape, Tape
from xcheck.training.ladder import probe_steps
from xcheck.training.lockstep import Moment

_WEIGHT = 2.0**-6
"""From a power of two, `w * (1 - d)` and `w - d * w` round to the same number."""
LARGE = 8.0, -8.0
"""In each tensor, in the first steps."""
_VISIBLE_RATE = 1e-5
"""At this rate the usual decay of 0.01 takes two float32 units a step."""
_RISE = 1e-4
"""A rate that grows by a smaller share in a step may only be rounded."""
_STEADY = 0.96
"""A warm-up's rise is at least this share of the one before. That of the usual momentum fades faster."""
_BUDGETS = {False: (1200, 2**28), True: (10_000, 2**30)}
"""The most steps and elements of work, by whether the rate is still too small to show a decay."""
_OP_ELEMENTS = 2048
"""An op's overhead, as elements of work."""


class WarmUp:
    def __init__(self, shapes: Mapping[str, Shape], steps: int, tape: Tape, *, resets: bool) -> None:
        """`steps` are the case's, and `tape` is that of one of them."""
        self.resets, self._steps = resets, steps
        self._gradient = min(1e-3, 0.1 / math.sqrt(sum(map(math.prod, shapes.values())) or 1))
        patterns = np.array([[1, 0, -1, 0, 0], [0, 1, 0, -1 / 16, -1]]) * [[_WEIGHT], [self._gradient]]
        self._weights, self._gradients = (
            {name: np.resize(pattern, shape) for name, shape in shapes.items()}
            for pattern in patterns.astype(np.float32)
        )
        self._without_last_rows = {
            name: np.concatenate([x[:-1], 0 * x[-1:]]) if x.ndim == 2 and len(x) > 4 else x
            for name, x in self._gradients.items()
        }
        self._work = sum(value.size for value in tape.values) + _OP_ELEMENTS * len(tape.nodes)
        self._rates: list[float] = []
        """Of the steps that changed anything."""
        self._count = self._risen = 0
        """How many steps were seen, and how many up to the last one whose rate rose."""
        self.is_overwritten = False
        """A side keeps master weights of its own, so the probe must be run without `resets`."""
        self.most = max(steps, _BUDGETS[True][0])

    def weights(self, step: int) -> Mapping[str, Array]:
        if step >= len(LARGE):
            return self._weights
        weights = {name: x.copy() for name, x in self._weights.items()}
        for weight in weights.values():
            weight.flat[:1] = LARGE[step]  # Only one, so that the activations stay finite.
        return weights

    def gradients(self, step: int) -> Mapping[str, Array]:
        return self._gradients if step < len(LARGE) else self._without_last_rows

    def goes_on(self, theirs: Moment, ours: Moment) -> bool:
        """After each step."""
        self._count += 1
        if self.resets and self._count == len(LARGE) and any(map(_is_overwritten, (theirs, ours))):
            self.is_overwritten = True
            return False
        if rate := self._rate(theirs.changes()):
            self._rates.append(rate)
        if len(self._rates) < 3:
            return self._count < max(self._steps, probe_steps(self._steps))
        first, second = np.diff(self._rates[-3:])
        if rate and min(first, second) > _RISE * rate and (second >= _STEADY * first or self._is_small):
            self._risen = self._count
        steps, work = _BUDGETS[self._is_small]
        most = min(steps, work // self._work) if self._risen >= min(self._steps, self._count - 1) else 0
        # A little further than the rise, to see what follows it.
        return self._count < min(self._risen * 1.1 + len(LARGE) + 3, max(most, self._steps))

    def unfinished(self) -> tuple[int, int | None] | None:
        """If the rate still rose at the end: the steps run, and how many would show a decay, if more."""
        if not self._risen or self._risen < self._count:
            return None
        slope = (self._rates[-1] - self._rates[0]) / self._count
        needed = self._count + math.ceil((_VISIBLE_RATE - self._rates[-1]) / abs(slope))
        return self._count, needed if self._is_small else None

    @property
    def _is_small(self) -> bool:
        return self._rates[-1] < _VISIBLE_RATE

    def _rate(self, changes: Mapping[str, Array]) -> float:
        """Adam moves by its rate whatever the gradient's size, and SGD by the rate times the gradient."""
        moves = [abs(changes[name].flat[[1, 3]]) for name, x in self._weights.items() if x.size > 3]
        large, small = map(float, np.nan_to_num(np.max(moves, 0), posinf=0) if moves else (0, 0))
        return large if large < 4 * small else large / self._gradient


def _is_overwritten(moment: Moment) -> bool:
    """The large weights were written with the other sign, and have the first one again."""
    pairs = [(moment.before[name], moment.turned.weights[name]) for name in moment.given]
    return moment.turned.ignored_writes or bool(sum(np.vdot(old, new + old / 2) for old, new in pairs) < 0)
