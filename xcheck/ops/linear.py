"""Dense layers and embeddings."""

from dataclasses import dataclass

import numpy as np

from xcheck.ops.base import Convention, Misfit, Op, Settings, Slot, Value, bias_slot, kernel_slot
from xcheck.ops.checks import at_least, one_float, only
from xcheck.tape.data import Array, Shape


def project(x: Array, kernel: Array, bias: Array | None = None) -> Array:
    y: Array = np.tensordot(x, kernel, 1)
    return y if bias is None else y + bias


@dataclass(frozen=True, kw_only=True)
class Dense(Op):
    """x @ kernel + bias, on the last axis. The kernel is (in, out)."""

    features: int
    bias: bool

    def shape(self, *inputs: Shape) -> Shape:
        return (*inputs[0][:-1], self.features)

    def slots(self, *inputs: Shape) -> dict[str, Slot]:
        width = inputs[0][-1]
        kernel = {"kernel": kernel_slot(width, self.features, fan_in=width)}
        return kernel | ({"bias": bias_slot(self.features)} if self.bias else {})

    def apply(self, inputs: tuple[Array, ...], weights: dict[str, Array]) -> Array:
        return project(inputs[0], weights["kernel"], weights["bias"] if self.bias else None)


@dataclass(frozen=True, kw_only=True)
class Embedding(Op):
    """table[ids]."""

    vocabulary: int
    features: int

    def shape(self, *inputs: Shape) -> Shape:
        return (*inputs[0], self.features)

    def slots(self, *inputs: Shape) -> dict[str, Slot]:
        return {"table": Slot((self.vocabulary, self.features), 1.0)}

    def apply(self, inputs: tuple[Array, ...], weights: dict[str, Array]) -> Array:
        return weights["table"].take(inputs[0], axis=0)


@dataclass(frozen=True, kw_only=True)
class DenseLayer(Settings):
    """x @ kernel + bias on the last axis, which becomes `features` wide."""

    features: int
    bias: bool = True

    def resolve(self, convention: Convention, *inputs: Value) -> Op:
        one_float(inputs, 2)
        return Dense(features=at_least("features", self.features), bias=self.bias)


@dataclass(frozen=True, kw_only=True)
class EmbeddingLayer(Settings):
    """A row of `features` numbers for each integer id. `vocabulary` defaults to the greatest id plus 1."""

    features: int
    vocabulary: int | None = None

    def resolve(self, convention: Convention, *inputs: Value) -> Op:
        ids = only(inputs)
        if ids.dtype != "int" or ids.bounds is None:
            raise Misfit(
                f"an embedding takes integer ids, but its input holds {ids.dtype}s",
                help="give it an input with an integer range",
            )
        least, greatest = ids.bounds
        vocabulary = greatest + 1 if self.vocabulary is None else at_least("vocabulary", self.vocabulary)
        if least < 0 or greatest >= vocabulary:
            raise Misfit(
                f"the ids run from {least} to {greatest}, outside a table of {vocabulary} rows",
                setting=None if least < 0 else "vocabulary",
                help="ids must be at least 0 and less than `vocabulary`",
            )
        return Embedding(vocabulary=vocabulary, features=at_least("features", self.features))
