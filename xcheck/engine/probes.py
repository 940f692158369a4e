"""The inputs on which a segment is tried: the reference's own, and some that bring faults out."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from xcheck.engine.links import Link
from xcheck.engine.measure import norm
from xcheck.engine.runs import Run
from xcheck.tape.data import Array
from xcheck.tape.protocol import Replay


@dataclass(frozen=True)
class Probe:
    words: str | None
    scale: float = 1.0
    """Of inputs near 1; inputs further from 1 on the other side get more."""
    gain: float = 1.0
    """Of the inputs as they are."""
    weight_scale: float = 1.0
    varies_constants: bool = False
    """Weights that still hold their initial constants get other values."""
    noise: float = 0.0
    has_gradients: bool = True
    cotangent_scale: float = 1.0
    is_speculative: bool = False
    """The model may never get such values, so a difference on them is a doubt."""

    @property
    def changes_weights(self) -> bool:
        return self.weight_scale != 1 or self.varies_constants

    @property
    def amplifies(self) -> bool:
        """Its values may overflow, and its scores may outweigh a mask's fill."""
        return max(abs(self.scale), self.gain, self.weight_scale) > 1

    def apply(self, inputs: Mapping[Link, Array]) -> tuple[Array, ...]:
        values = tuple(inputs.values())
        with np.errstate(all="ignore"):
            if self.scale != 1:
                # An op may rightly count on its input's sign, as after a ReLU.
                values = tuple(
                    x - x.mean() if self.scale < 1 and x.min() < 0 < x.max() else x for x in values
                )
                size = _size_of(values)
                factor = self.scale / (max(size, 1.0) if self.scale < 1 else min(size, 1.0))
                values = tuple(np.asarray(x * factor) for x in values)
            return self._with_noise(
                values if self.gain == 1 else tuple(np.asarray(x * self.gain) for x in values)
            )

    def _with_noise(self, values: tuple[Array, ...]) -> tuple[Array, ...]:
        if not self.noise:
            return values
        draw, size = np.random.default_rng(1).standard_normal, _size_of(values)
        return tuple(np.asarray(x + self.noise * size * draw(x.shape)) for x in values)

    def jittered(self) -> "Probe":
        """Steps off the kinks, where frameworks choose different gradients."""
        return replace(self, words=self.words or "inputs with a little noise", noise=1e-7)


@dataclass(frozen=True)
class _Drawn(Probe):
    kept: frozenset[Link] = frozenset()
    mirrors: bool = False

    def apply(self, inputs: Mapping[Link, Array]) -> tuple[Array, ...]:
        draw = np.random.default_rng(5).standard_normal

        def other(x: Array) -> Array:
            return np.asarray(self.scale * (x if self.mirrors else draw(x.shape, np.float32)))

        return tuple(x if link in self.kept else other(x) for link, x in inputs.items())


@dataclass(frozen=True)
class _Uneven(Probe):
    def apply(self, inputs: Mapping[Link, Array]) -> tuple[Array, ...]:
        def spread(x: Array) -> Array:
            powers = np.linspace(0, -32, len(x), dtype=np.float32).round()
            return np.asarray((x.T * 2**powers).T)

        return tuple(spread(x) if x.ndim else x for x in inputs.values())


@dataclass(frozen=True)
class Witness(Probe):
    """Given values: those on which a shorter segment failed, or those that another input leads to."""

    inputs: Mapping[Link, Array] = field(default_factory=dict, compare=False)
    weights: tuple[Mapping[int, Array], ...] = field(default=({}, {}), compare=False)
    """For each side, by tensor."""
    identity: object = field(default_factory=object)

    def apply(self, inputs: Mapping[Link, Array]) -> tuple[Array, ...]:
        return self._with_noise(tuple(self.inputs.get(link, value) for link, value in inputs.items()))


def _size_of(values: Sequence[Array]) -> float:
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
UNEVEN = _Uneven("examples of very different sizes", has_gradients=False)
"""Shows a floor, even 80 dB down, that is taken from the whole batch and not from each example."""
VARIED = Probe("other values for the constant weights", varies_constants=True, has_gradients=False)
"""Shows what a zero bias or a unit scale hides."""


def any_sign(kept: Iterable[Link] = ()) -> list[Probe]:
    """Show a slope or a cap on the side of zero that the real input happens to miss."""
    drawn = _Drawn("random inputs", 4.0, has_gradients=False, kept=frozenset(kept))
    return [
        drawn,
        replace(drawn, scale=-4.0),
        replace(drawn, words="negated inputs", scale=-2.0, mirrors=True),
    ]


def scaled_inputs(gain: float) -> Probe:
    return Probe(f"{'larger' if gain > 1 else 'smaller'} inputs", gain=gain, has_gradients=False)


def larger_weights(scale: float) -> Probe:
    return Probe("larger weights", weight_scale=scale, has_gradients=False)


def redrawn(run: Run, links: Sequence[Link]) -> Witness | None:
    """What the links hold when the model gets other inputs of the same kind.

    Each column is shuffled and gets random signs, and zeros become ones. That breaks what the given values
    happen to have in common, such as an order, a zero mean, or the likeness of two inputs.
    """
    graph, draw = run.graph, np.random.default_rng(3)
    given = {link.reference: graph.values[link.reference] for link in links if link.how == "input"}
    if not (given := {tensor: x for tensor, x in given.items() if tensor in graph.signals}):
        return None
    feeds = {}
    for tensor, x in given.items():
        shuffled = draw.permuted(x.reshape(-1, x.shape[-1] if x.ndim > 1 else 1), axis=0).reshape(x.shape)
        feeds[tensor] = np.asarray((shuffled + (shuffled == 0)) * draw.choice((-1, 1), x.shape), x.dtype)
    inner = [link for link in links if link.reference in graph.signals]
    values = run.replay(Replay(graph.live, feeds, tuple(link.reference for link in inner))).values
    found = {link: x for link, x in zip(inner, values, strict=False) if x.shape == link.layout.reference}
    has_both_signs = all((x.real < 0).any() and (x.real > 0).any() for x in given.values())
    words = "shuffled inputs" if has_both_signs else "inputs of both signs"
    return Witness(words, has_gradients=False, inputs=found, is_speculative=not has_both_signs)
