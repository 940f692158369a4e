"""One run of made-up weights and gradients that shows every setting of an optimizer.

Magnitudes are log-uniform over the elements, so each step tests every scale. Half of the elements start at
zero, where a change is stored exactly; a quarter get no gradient, and show the decay alone; the rest show
how the two combine. Some gradients stop after the first step, and show how the averages fade. The last steps
have large gradients, to show clipping.
"""

import math
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from xcheck.tape.data import Array, Shape

LOUD_STEPS = 2
_LEAST_STEPS, _MOST_STEPS = 6, 12
QUIET = 4e-3
"""No gradient before the loud steps is larger."""
# A prime, so that no axis of a large tensor repeats; and short, so that any two samples have elements with
# the same history, which can be compared without a formula.
_PERIOD = 251


class Probe(Protocol):
    """Made-up weights and gradients for the reference's parameters."""

    resets: bool
    """The weights are written before every step, and not only before the first."""

    def weights(self, step: int) -> Mapping[str, Array]: ...

    def gradients(self, step: int) -> Mapping[str, Array]: ...


def probe_steps(steps: int) -> int:
    return min(max(steps, _LEAST_STEPS), _MOST_STEPS)


class Ladder:
    resets = False

    def __init__(self, shapes: Mapping[str, Shape], steps: int) -> None:
        self.shapes, self.steps = shapes, probe_steps(steps)
        draw = np.random.default_rng(0)
        kinds = np.arange(_PERIOD) % 4
        self._weights = _signs(draw) * 10 ** draw.uniform(-8, 0, _PERIOD) * (kinds % 2 == 0)
        # The norm of a large model's quiet gradients must stay below any threshold for clipping.
        size = sum(map(math.prod, shapes.values()))
        top = min(-3, -1 - math.log10(max(size, 1)) / 2)
        self._scales = 10 ** draw.uniform(-12, top, _PERIOD) * (kinds != 2)
        self._lasting = np.arange(_PERIOD) % 8 != 7
        # A tensor of one element must show both.
        self._weights[::16], self._scales[::16] = 0.5, 10 ** draw.uniform(-10, -7, len(kinds[::16]))
        self._loudness = 10 ** draw.uniform(-4, 3, _PERIOD) * (kinds != 2)

    def weights(self, step: int = 0) -> dict[str, Array]:
        return self._spread(self._weights)

    def gradients(self, step: int) -> dict[str, Array]:
        draw = np.random.default_rng(1 + step)
        scales = self._loudness if step >= self.steps - LOUD_STEPS else self._scales
        scales = scales * self._lasting if step else scales
        return self._spread(_signs(draw) * scales * 10 ** draw.uniform(-0.5, 0.5, _PERIOD))

    def _spread(self, values: Array) -> dict[str, Array]:
        values = values.astype(np.float32)
        return {
            name: np.resize(np.roll(values, -(112 * at % 240)), shape)
            for at, (name, shape) in enumerate(self.shapes.items())
        }


def _signs(draw: np.random.Generator) -> Array:
    return draw.choice([-1.0, 1.0], _PERIOD)
