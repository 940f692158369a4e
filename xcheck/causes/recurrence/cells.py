"""The conventions in which recurrent cells differ, as changes to the weights of the stock formulas."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from itertools import permutations, product
from typing import Literal

import numpy as np

from xcheck.ops import GRU, LSTM
from xcheck.tape.data import Array

RECORDED = 1e-5
"""How close a float32 recording of a recurrence is to its formula."""
_RAMPS = (None, 0.2, 1 / 6)
_SAMPLED_UNITS = 8


@dataclass(frozen=True)
class Weights:
    """The last two axes of each are (gates, units)."""

    kernel: Array
    recurrent_kernel: Array
    bias: Array
    recurrent_bias: Array

    @property
    def gates(self) -> str:
        return LSTM.GATES if len(self.bias) == len(LSTM.GATES) else GRU.GATES


@dataclass(frozen=True)
class Convention:
    order: str
    """The gate that each block of the weights is used as."""
    ramp: float | None = None
    """The slope of hard sigmoid gates."""
    forget_bias: float = 0.0
    reset_after: bool = True
    update_keeps: bool = True
    """The update gate weights the old state, not the candidate."""
    recurrent_bias: Literal["kept", "merged", "dropped"] = "kept"

    def unlike(self, other: "Convention") -> list[str]:
        return [f.name for f in fields(self) if getattr(self, f.name) != getattr(other, f.name)]

    def states(self, weights: Weights, x: Array) -> Array:
        """For x of shape (batch, time, features)."""
        gates, units = weights.gates, weights.bias.shape[-1]
        named = {
            name: array[..., [self.order.index(gate) for gate in gates], :]
            for name, array in vars(weights).items()
        }
        if not self.update_keeps:
            for array in named.values():
                array[..., gates.index("z"), :] *= -1
        is_merged = self.recurrent_bias == "merged" or (gates == LSTM.GATES and self.recurrent_bias == "kept")
        named["bias"] += is_merged * named["recurrent_bias"]
        if self.forget_bias:
            named["bias"][gates.index("f")] += self.forget_bias
        flat = {name: array.reshape(*array.shape[:-2], -1) for name, array in named.items()}
        if gates == LSTM.GATES:
            return LSTM(features=units, ramp=self.ramp).apply((x,), flat)
        is_kept = self.recurrent_bias == "kept"
        return GRU(
            features=units, ramp=self.ramp, reset_after=self.reset_after, recurrent_bias=is_kept
        ).apply((x,), flat)


def conventions(gates: str, offsets: Iterable[float] = (), *, reordered: bool = True) -> Iterator[Convention]:
    """The stock one first. `offsets` are guesses for a forget bias."""
    orders = map("".join, permutations(gates)) if reordered else [gates]
    for order, ramp in product(orders, _RAMPS):
        if gates == LSTM.GATES:
            for offset in dict.fromkeys((0.0, 1.0, *offsets)):
                yield Convention(order, ramp, offset)
                yield Convention(order, ramp, offset, recurrent_bias="dropped")
            continue
        for after, keeps in product((True, False), repeat=2):
            plain = Convention(order, ramp, reset_after=after, update_keeps=keeps)
            yield from (
                plain,
                replace(plain, recurrent_bias="merged"),
                replace(plain, recurrent_bias="dropped"),
            )


def fitting(weights: Weights, x: Array, states: Array, offsets: Iterable[float]) -> dict[Convention, float]:
    """Each convention that gives these states, with its error. They may lack the last step."""
    # The first step reads no state, so a few of its units rule most conventions out cheaply.
    few = Weights(*(array[..., :_SAMPLED_UNITS] for array in vars(weights).values()))
    few = replace(few, recurrent_kernel=few.recurrent_kernel[:_SAMPLED_UNITS])
    found = {}
    for convention in conventions(weights.gates, offsets):
        if _error(states[:, :1, :_SAMPLED_UNITS], convention.states(few, x[:, :1])) < RECORDED:
            found[convention] = _error(states, convention.states(weights, x[:, : states.shape[1]]))
    return {convention: error for convention, error in found.items() if error < RECORDED}


def _error(expected: Array, actual: Array) -> float:
    """Of the closest sequence: a padding mask may have stopped the others early."""
    sizes, gaps = (np.sqrt(np.square(y).sum(axis=(1, 2))) for y in (expected, expected - actual))
    return float(np.min(gaps[sizes > 0] / sizes[sizes > 0], initial=np.inf))
