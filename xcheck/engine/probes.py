"""The inputs on which a segment is tried: the reference's own, and some that bring faults out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from xcheck.engine.links import Link
from xcheck.engine.measure import norm
from xcheck.tape.data import Array


@dataclass(frozen=True)
class Probe:
    words: str | None
    scale: float = 1.0
    """Of inputs near 1; inputs further from 1 on the other side get more."""
    weight_scale: float = 1.0
    varies_constants: bool = False
    """Weights that still hold their initial constants get other values."""
    noise: float = 0.0
    has_gradients: bool = True
    cotangent_scale: float = 1.0

    @property
    def changes_weights(self) -> bool:
        return self.weight_scale != 1 or self.varies_constants

    @property
    def amplifies(self) -> bool:
        """Its values may overflow, and its scores may outweigh a mask's fill."""
        return abs(self.scale) > 1 or self.weight_scale > 1

    def apply(self, inputs: Mapping[Link, Array]) -> tuple[Array, ...]:
        values = tuple(inputs.values())
        with np.errstate(all="ignore"):
            if self.scale != 1:
                # An op may rightly count on its input's sign, as after a ReLU.
                values = tuple(
                    x - x.mean() if self.scale < 1 and x.min() < 0 < x.max() else x for x in values
                )
                size = size_of(values)
                factor = self.scale / (max(size, 1.0) if self.scale < 1 else min(size, 1.0))
                values = tuple(np.asarray(x * factor) for x in values)
            return self._with_noise(values)

    def _with_noise(self, values: tuple[Array, ...]) -> tuple[Array, ...]:
        if not self.noise:
            return values
        draw, size = np.random.default_rng(1).standard_normal, size_of(values)
        return tuple(np.asarray(x + self.noise * size * draw(x.shape)) for x in values)

    def jittered(self) -> "Probe":
        """Steps off the kinks, where frameworks choose different gradients."""
        return replace(self, words=self.words or "inputs with a little noise", noise=1e-7)


class _Drawn(Probe):
    def apply(self, inputs: Mapping[Link, Array]) -> tuple[Array, ...]:
        draw = np.random.default_rng(5).standard_normal
        return tuple(np.asarray(self.scale * draw(x.shape, np.float32)) for x in inputs.values())


@dataclass(frozen=True)
class Witness(Probe):
    """The very values on which a segment failed, to be run in a longer one."""

    inputs: Mapping[Link, Array] = field(default_factory=dict, compare=False)
    weights: tuple[Mapping[int, Array], ...] = field(default=({}, {}), compare=False)
    """For each side, by tensor."""
    identity: object = field(default_factory=object)

    def apply(self, inputs: Mapping[Link, Array]) -> tuple[Array, ...]:
        return self._with_noise(tuple(self.inputs.get(link, value) for link, value in inputs.items()))


def size_of(values: Sequence[Array]) -> float:
    """The largest root mean square, as a power of two, by which floats scale exactly."""
    size = max((norm(x) / math.sqrt(x.size) for x in values), default=0.0)
    return 2.0 ** round(math.log2(size)) if 0 < size < math.inf else 1.0


LOUD = 2.0**10
"""A cotangent this large shows a gradient that is clipped."""

REAL = Probe(None)
SMALL = Probe("small inputs", scale=2.0**-8)
"""Shows an epsilon."""
SHRUNK = Probe("small inputs and weights", scale=2.0**-8, weight_scale=2.0**-8)
"""Shows an epsilon behind a bias."""
NEGATED = Probe("weights of the opposite sign", weight_scale=-1.0, has_gradients=False)
"""Shows the side of an activation that a large bias keeps out of reach."""
LARGE = Probe("large inputs", scale=16.0, cotangent_scale=LOUD)
"""Shows a clip or a cap, of a value or of a gradient."""
VARIED = Probe("other values for the constant weights", varies_constants=True, has_gradients=False)
"""Shows what a zero bias or a unit scale hides."""
ANY_SIGN = tuple(_Drawn("random inputs", scale=scale, has_gradients=False) for scale in (4.0, -4.0))
"""Show a slope or a cap on the side of zero that the real input happens to miss."""


def larger_inputs(scale: float) -> Probe:
    return Probe("very large inputs", scale=scale, has_gradients=False)


def larger_weights(scale: float) -> Probe:
    return Probe("larger weights", weight_scale=scale, has_gradients=False)
