"""Zero biases and unit scales hide faults, so copied weights are varied first."""

from collections.abc import Iterator, Mapping

import numpy as np

from xcheck.tape.data import Array, Weight
from xcheck.weights.pairing import Pairing


def constant_weights(pairing: Pairing) -> list[str]:
    """Those that weaken a test, as they reach an output; every weight, if nothing was ever learned."""
    run, constant = pairing.reference.run, _unlearned(pairing)
    if len(constant) == len(run.own):
        return constant
    used = set(run.graph.weights_of(run.graph.live))
    return [name for name in constant if name in used]


def _unlearned(pairing: Pairing) -> list[str]:
    """The reference's learned weights that are still as a constant initialiser left them."""
    run = pairing.reference.run
    paired = {name for _, theirs in pairing.pairs for name in theirs.sources}
    return [name for name, w in run.own.items() if (w.trainable or name in paired) and is_constant(w.value)]


def perturbed(pairing: Pairing) -> dict[str, Array]:
    """Also the weights that reach no output, which a training step may use."""
    own = pairing.reference.run.own
    return varied({name: own[name].value for name in (*_unlearned(pairing), *_duplicates(own))})


def _duplicates(own: Mapping[str, Weight]) -> Iterator[str]:
    """A target network starts as a copy of the online one, and either could then stand for the other."""
    seen: dict[object, Array] = {}
    for name, weight in own.items():
        if weight.parameter and (value := weight.value).size > 1:
            first = seen.setdefault((value.shape, value.flat[:8].tobytes()), value)
            if first is not value and np.array_equal(first, value):
                yield name


def varied(constants: Mapping[str, Array]) -> dict[str, Array]:
    generator, found = np.random.default_rng(0), {}
    for name, value in constants.items():
        noise = generator.uniform(-1, 1, value.shape)
        spread = 0.2 * min(1, 8 * max(value.shape, default=1) ** -0.5) if value.ndim > 1 else 0.2
        found[name] = np.asarray(
            value + noise * np.where(abs(value) < 0.05, spread, 0.3 * value), value.dtype
        )
    return found


def is_constant(value: Array) -> bool:
    """An LSTM's bias starts as zeros and ones."""
    if value.size < 2:
        return value.size == 1 and value.item() in (0, 1)
    head = value.flat[:64]
    if head.min() != head.max() and not np.isin(head, (0, 1)).all():
        return False
    return bool(value.min() == value.max() or np.isin(value, (0, 1)).all())
