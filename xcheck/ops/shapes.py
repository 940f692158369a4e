"""Layers that only move elements."""

import math
from dataclasses import dataclass

import numpy as np

from xcheck.ops.base import CHANNEL_AXIS, Convention, Misfit, Op, Settings, Value
from xcheck.ops.checks import axis_of, listed, one_float, or_default, several_floats, within
from xcheck.ops.windows import Amounts, PadMode, Pads, all_axes, check_reach, pad, stated_pads
from xcheck.tape.data import Array, Shape

MAX_RANK = 6


@dataclass(frozen=True, kw_only=True)
class Flatten(Op):
    """Transposes to `order`, which starts with the batch axis 0, and joins the other axes."""

    order: tuple[int, ...]

    def shape(self, *inputs: Shape) -> Shape:
        return (inputs[0][0], math.prod(inputs[0][1:]))

    def apply(self, inputs: tuple[Array, ...], weights: dict[str, Array]) -> Array:
        return inputs[0].transpose(self.order).reshape(len(inputs[0]), -1)


@dataclass(frozen=True, kw_only=True)
class Reshape(Op):
    to: Shape

    def shape(self, *inputs: Shape) -> Shape:
        if math.prod(self.to) != math.prod(inputs[0]):
            raise Misfit(
                f"the {math.prod(inputs[0])} elements of {list(inputs[0])} do not fill this shape",
                setting="shape",
                help="give the whole shape, batch axis included; one size may be -1",
            )
        return self.to

    def apply(self, inputs: tuple[Array, ...], weights: dict[str, Array]) -> Array:
        return inputs[0].reshape(self.to)


@dataclass(frozen=True, kw_only=True)
class Transpose(Op):
    axes: tuple[int, ...]

    def shape(self, *inputs: Shape) -> Shape:
        if sorted(self.axes) != list(range(len(inputs[0]))):
            raise Misfit(
                f"`axes` must name each of the {len(inputs[0])} axes once",
                setting="axes",
                help=f"write {list(range(len(inputs[0])))} in the new order",
            )
        return tuple(inputs[0][axis] for axis in self.axes)

    def apply(self, inputs: tuple[Array, ...], weights: dict[str, Array]) -> Array:
        return inputs[0].transpose(self.axes)


@dataclass(frozen=True, kw_only=True)
class Pad(Op):
    """`pads` has a pair for every axis. The modes are NumPy's."""

    pads: Pads
    mode: PadMode
    value: float = 0.0

    def shape(self, *inputs: Shape) -> Shape:
        return tuple(size + sum(pair) for size, pair in zip(inputs[0], self.pads, strict=True))

    def apply(self, inputs: tuple[Array, ...], weights: dict[str, Array]) -> Array:
        return pad(inputs[0], self.pads, self.mode, self.value)


@dataclass(frozen=True, kw_only=True)
class Concat(Op):
    axis: int

    def shape(self, *inputs: Shape) -> Shape:
        axis = axis_of("axis", self.axis, inputs[0])
        if len({(len(shape), *shape[:axis], *shape[axis + 1 :]) for shape in inputs}) > 1:
            raise Misfit(
                f"shapes {listed(inputs)} cannot be joined on axis {self.axis}",
                help="they must agree on every other axis; `axis` chooses the one that may differ",
            )
        return (*inputs[0][:axis], sum(shape[axis] for shape in inputs), *inputs[0][axis + 1 :])

    def apply(self, inputs: tuple[Array, ...], weights: dict[str, Array]) -> Array:
        return np.concatenate(inputs, self.axis)


@dataclass(frozen=True, kw_only=True)
class FlattenLayer(Settings):
    """Joins all axes but the batch, in the reference's layout: C, H, W in PyTorch and ONNX, else H, W, C."""

    def resolve(self, convention: Convention, *inputs: Value) -> Op:
        return Flatten(order=tuple(range(len(one_float(inputs, 2)))))


@dataclass(frozen=True, kw_only=True)
class ReshapeLayer(Settings):
    """The same elements in `shape`, which includes the batch axis. One size may be -1."""

    shape: tuple[int, ...]

    def resolve(self, convention: Convention, *inputs: Value) -> Op:
        count = math.prod(one_float(inputs))
        known = [size for size in self.shape if size != -1]
        if not 0 < len(self.shape) <= min(len(known) + 1, MAX_RANK) or min(known, default=1) < 1:
            raise Misfit(
                f"`shape` cannot be {list(self.shape)}",
                setting="shape",
                help=f"write 1 to {MAX_RANK} positive sizes; one of them may be -1",
            )
        return Reshape(to=tuple(count // math.prod(known) if size == -1 else size for size in self.shape))


@dataclass(frozen=True, kw_only=True)
class TransposeLayer(Settings):
    """Puts the axes, the batch's included, in the order `axes`."""

    axes: tuple[int, ...]

    def resolve(self, convention: Convention, *inputs: Value) -> Op:
        shape = one_float(inputs)
        return Transpose(axes=tuple(axis_of("axes", axis, shape) for axis in self.axes))


@dataclass(frozen=True, kw_only=True)
class PadLayer(Settings):
    """Pads the spatial axes by a number, or each by a number or [before, after].

    A list as long as the input's shape pads every axis.
    `mode` is `constant` (with `value`), `reflect` (about the border element), `symmetric` (which repeats
    that element), `edge` or `wrap`.
    """

    padding: Amounts
    mode: PadMode = "constant"
    value: float | None = None

    def resolve(self, convention: Convention, *inputs: Value) -> Op:
        shape = one_float(inputs)
        if isinstance(self.padding, tuple) and len(self.padding) == len(shape):
            pads = stated_pads(self.padding, len(shape))
        elif len(shape) < 3:
            raise Misfit(
                "this input has no spatial axes", setting="padding", help="list an entry for every axis"
            )
        else:
            pads = all_axes(stated_pads(self.padding, len(shape) - 2), CHANNEL_AXIS[convention])
        check_reach(pads, shape, self.mode)
        if self.value is not None and self.mode != "constant":
            raise Misfit(
                f"`{self.mode}` padding has no `value`", setting="value", help="remove it, or `mode`"
            )
        return Pad(pads=pads, mode=self.mode, value=within("value", or_default(self.value, 0.0)))


@dataclass(frozen=True, kw_only=True)
class ConcatLayer(Settings):
    """Joins its inputs along `axis`: by default the channels if they have 4 or more axes, else the last."""

    axis: int | None = None

    def resolve(self, convention: Convention, *inputs: Value) -> Op:
        rank = len(several_floats(inputs)[0])
        return Concat(axis=or_default(self.axis, CHANNEL_AXIS[convention] if rank >= 4 else -1))
