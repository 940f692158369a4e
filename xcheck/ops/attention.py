"""Multi-head self-attention and rotary positions."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from xcheck.ops.base import Convention, Misfit, Op, Settings, Slot, Value, bias_slot, kernel_slot
from xcheck.ops.checks import at_least, divides, has_rank, one_float, or_default, positive, within
from xcheck.ops.linear import project
from xcheck.ops.special import softmax
from xcheck.tape.data import Array, Shape

MaskedRows: TypeAlias = Literal["zeros", "mean", "nan"]
"""What a query that may see no key gives; `mean` is the mean of all values."""

PROJECTIONS = ("query", "key", "value", "out")


@dataclass(frozen=True, kw_only=True)
class Rotary(Op):
    """Turns pair j of the last axis's d features, at time t, by (offset + t) * base ** (-2j / d)."""

    base: float
    interleaved: bool
    """Pair j is features (2j, 2j + 1), not (j, j + d/2)."""
    offset: int = 0
    time_axis: int = 1

    def shape(self, *inputs: Shape) -> Shape:
        if inputs[0][-1] % 2:
            raise Misfit(
                f"rotary positions turn pairs of features, but there are {inputs[0][-1]}",
                help="make the width, or that of each head, even",
            )
        return inputs[0]

    def apply(self, inputs: tuple[Array, ...], weights: dict[str, Array]) -> Array:
        x = np.moveaxis(inputs[0], self.time_axis, -2)
        time, width = x.shape[-2:]
        angles = np.outer(self.offset + np.arange(time), self.base ** (-np.arange(0, width, 2) / width))
        turned = rotate(x, np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype), self.interleaved)
        return np.moveaxis(turned, -2, self.time_axis)


def rotate(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else np.split(x, 2, axis=-1)
    return np.stack([a * cos - b * sin, b * cos + a * sin], axis=-1 if interleaved else -2).reshape(x.shape)


def attend(
    query: Array,
    key: Array,
    value: Array,
    *,
    scale: float,
    causal: bool = False,
    mask: Array | None = None,
    bias: Array | None = None,
    masked_rows: MaskedRows = "zeros",
) -> Array:
    """softmax(scale * query @ key.T + bias) @ value, on (..., time, features).

    `mask` is True where a query may see a key; it and `bias` broadcast to (..., queries, keys).
    `causal` lets query i see keys 0 to i.
    """
    scores = query @ key.swapaxes(-1, -2) * scale
    if bias is not None:
        scores = scores + bias
    if causal:
        earlier = np.tri(*scores.shape[-2:], dtype=np.bool_)
        mask = earlier if mask is None else mask & earlier
    if mask is not None:
        scores = np.where(mask, scores, -np.inf)
    blind = np.isneginf(scores).all(-1, keepdims=True)
    shares = softmax(np.where(blind, 0, scores), -1)
    if masked_rows != "mean":
        shares = np.where(blind, 0 if masked_rows == "zeros" else np.nan, shares)
    y: Array = shares @ value
    return y


@dataclass(frozen=True, kw_only=True)
class Attention(Op):
    """Self-attention on (batch, time, width). A second input, (batch, time), is nonzero at real tokens."""

    heads: int
    scale: float
    causal: bool
    bias: bool
    masked_rows: MaskedRows
    rotary: Rotary | None = None
    """Applied to queries and keys, as (batch, time, heads, features)."""

    def shape(self, *inputs: Shape) -> Shape:
        width = inputs[0][-1]
        divides("heads", self.heads, width, "features")
        if self.rotary:
            self.rotary.shape((width // self.heads,))
        return inputs[0]

    def slots(self, *inputs: Shape) -> dict[str, Slot]:
        width = inputs[0][-1]
        slots = {f"{part}_kernel": kernel_slot(width, width, fan_in=width) for part in PROJECTIONS}
        return slots | {f"{part}_bias": bias_slot(width) for part in PROJECTIONS if self.bias}

    def apply(self, inputs: tuple[Array, ...], weights: dict[str, Array]) -> Array:
        x = inputs[0]

        def dense(part: str, x: Array) -> Array:
            return project(x, weights[f"{part}_kernel"], weights[f"{part}_bias"] if self.bias else None)

        q, k, v = (dense(part, x).reshape(*x.shape[:2], self.heads, -1) for part in PROJECTIONS[:3])
        if self.rotary:
            q, k = self.rotary.apply((q,), {}), self.rotary.apply((k,), {})
        mixed = attend(
            q.swapaxes(1, 2),
            k.swapaxes(1, 2),
            v.swapaxes(1, 2),
            scale=self.scale,
            causal=self.causal,
            mask=inputs[1][:, None, None, :] != 0 if len(inputs) > 1 else None,
            masked_rows=self.masked_rows,
        )
        return dense("out", mixed.swapaxes(1, 2).reshape(x.shape))


@dataclass(frozen=True, kw_only=True)
class RotaryLayer(Settings):
    """Rotary positions on (batch, time, features) or (batch, time, heads, features).

    Pair j of d features turns by (`offset` + t) * `base` ** (-2j / d). The pairs are (j, j + d/2), or
    (2j, 2j + 1) if `interleaved`.
    """

    base: float = 10000.0
    interleaved: bool = False
    offset: int = 0

    def resolve(self, convention: Convention, *inputs: Value) -> Op:
        shape = one_float(inputs, 3)
        has_rank(shape, min(len(shape), 4), "batch, time, heads, features")
        return self.rotary()

    def rotary(self) -> Rotary:
        within("offset", at_least("offset", self.offset, 0), 0, 2**23)
        return Rotary(base=within("base", self.base, 1), interleaved=self.interleaved, offset=self.offset)


@dataclass(frozen=True, kw_only=True)
class AttentionLayer(Settings):
    """Multi-head self-attention on (batch, time, features), keeping the width.

    An optional second input, (batch, time), is a padding mask: 1 or true marks a real token. `scale` defaults
    to 1 / sqrt(features per head). A query that may see no key gives `masked_rows` before the output
    projection: `zeros` by default in PyTorch and ONNX, else the `mean` of all values. `rotary` is true, or
    the settings of a `rotary` layer, for queries and keys.
    """

    heads: int
    causal: bool = False
    scale: float | None = None
    bias: bool = True
    masked_rows: Literal["zeros", "mean"] | None = None
    rotary: bool | RotaryLayer = False

    def resolve(self, convention: Convention, *inputs: Value) -> Op:
        shape = one_float(inputs[:1])
        has_rank(shape, 3, "batch, time, features")
        if len(inputs) > 2 or any(mask.shape != shape[:2] or mask.dtype == "float" for mask in inputs[1:]):
            raise Misfit(
                f"attention takes a sequence and at most a mask: ints or bools of shape {list(shape[:2])}",
                help="it attends within one sequence; in the mask, 1 or true marks a real token",
            )
        head = shape[-1] // divides("heads", self.heads, shape[-1], "features")
        rotary = RotaryLayer() if self.rotary is True else self.rotary
        return Attention(
            heads=self.heads,
            scale=positive("scale", or_default(self.scale, head**-0.5)),
            causal=self.causal,
            bias=self.bias,
            masked_rows=self.masked_rows or ("zeros" if convention in ("torch", "onnx") else "mean"),
            rotary=rotary.rotary() if rotary else None,
        )
