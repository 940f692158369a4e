"""The inputs on which a segment is tried: the reference's own, and some that bring faults out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xcheck.engine.measure import norm
from xcheck.tape.data import Array


@dataclass(frozen=True)
class Probe:
    words: str | None
    scale: float = 1.0
    """Of inputs near 1; inputs further from 1 on the other side get more."""
    weight_scale: float = 1.0
    noise: float = 0.0
    has_gradients: bool = True

    def apply(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        if self.scale == 1 and not self.noise:
            return tuple(inputs)
        with np.errstate(all="ignore"):
            # An op may rightly count on its input's sign, as after a ReLU.
            centred = [x - x.mean() if self.scale < 1 and x.min() < 0 < x.max() else x for x in inputs]
            size = max((norm(x) / math.sqrt(x.size) for x in centred), default=0.0)
            size = 2.0 ** round(math.log2(size)) if 0 < size < math.inf else 1.0
            if self.noise:
                draw = np.random.default_rng(1).standard_normal
                return tuple(x + self.noise * size * draw(x.shape) for x in inputs)
            factor = self.scale / (max(size, 1.0) if self.scale < 1 else min(size, 1.0))
            return tuple(np.asarray(x * factor) for x in centred)


class _Drawn(Probe):
    def apply(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        draw = np.random.default_rng(5).standard_normal
        return tuple(np.asarray(self.scale * draw(x.shape, np.float32)) for x in inputs)


REAL = Probe(None)
SMALL = Probe("small inputs", scale=2.0**-8)
"""Shows an epsilon."""
SHRUNK = Probe("small inputs and weights", scale=2.0**-8, weight_scale=2.0**-8)
"""Shows an epsilon behind a bias."""
NEGATED = Probe("weights of the opposite sign", weight_scale=-1.0, has_gradients=False)
"""Shows the side of an activation that a large bias keeps out of reach."""
LARGE = Probe("large inputs", scale=16.0, has_gradients=False)
"""Shows a clip or a cap."""
ANY_SIGN = tuple(_Drawn("random inputs", scale=scale, has_gradients=False) for scale in (4.0, -4.0))
"""Show a slope or a cap on the side of zero that the real input happens to miss."""
JITTERED = Probe("inputs with a little noise", noise=1e-7)
"""Steps off the kinks, where frameworks choose different gradients."""
