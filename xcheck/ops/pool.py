"""Pooling over windows and over whole images."""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import ClassVar, Literal, TypeAlias

import numpy as np

from xcheck.ops.base import CHANNEL_AXIS, ChannelAxis, Convention, Misfit, Op, Settings, Value
from xcheck.ops.checks import or_default, sizes
from xcheck.ops.windows import (
    Padding,
    Pads,
    Sizes,
    all_axes,
    check_padded_size,
    image_shape,
    one_image,
    pad,
    positions,
    resolve_pads,
    spatial,
    spatial_axes,
    taps,
)
from xcheck.tape.data import Array, Shape

Reduction: TypeAlias = Literal["max", "mean"]


@dataclass(frozen=True, kw_only=True)
class Pool(Op):
    """The maximum or mean of each window."""

    reduction: Reduction
    kernel: Shape
    stride: Shape
    pads: Pads
    pad_value: float | None
    """What the padding holds. None leaves it out of the maximum, and out of the mean's divisor."""
    ceil_mode: bool
    """Keep a last window that starts inside the input but overhangs the padding; the overhang is left out."""
    channel_axis: ChannelAxis

    def overhang(self, shape: Shape) -> Pads:
        extra = []
        axes = zip(spatial(shape, self.channel_axis), self.kernel, self.stride, self.pads, strict=True)
        for n, k, s, (before, after) in axes:
            spare = n + before + after - k
            last_start = -(-spare // s) * s
            extra.append((0, last_start - spare if self.ceil_mode and 0 <= last_start < n + before else 0))
        return tuple(extra)

    def reach(self, shape: Shape) -> Pads:
        """The pads and the overhang together."""
        return tuple((a, b + more) for (a, b), (_, more) in zip(self.pads, self.overhang(shape), strict=True))

    def shape(self, *inputs: Shape) -> Shape:
        (shape,) = inputs
        counts = positions(spatial(shape, self.channel_axis), self.kernel, self.stride, self.reach(shape))
        return image_shape(shape[0], shape[self.channel_axis], counts, self.channel_axis)

    def apply(self, inputs: tuple[Array, ...], weights: dict[str, Array]) -> Array:
        shape = inputs[0].shape
        counts = spatial(self.shape(shape), self.channel_axis)
        combine, nothing = (np.maximum, -math.inf) if self.reduction == "max" else (np.add, 0.0)

        def gather(x: Array, border: float) -> Array:
            x = pad(x, all_axes(self.pads, -1), value=border)
            x = pad(x, all_axes(self.overhang(shape), -1), value=nothing)
            return reduce(
                combine, (x[at] for _, at in taps(self.kernel, self.stride, (1,) * len(counts), counts))
            )

        x = np.moveaxis(inputs[0], self.channel_axis, -1)
        y = gather(x, or_default(self.pad_value, nothing))
        if self.reduction == "mean":
            y = y / gather(np.ones_like(x[:1, ..., :1]), float(self.pad_value is not None))
        return np.moveaxis(y, -1, self.channel_axis)


@dataclass(frozen=True, kw_only=True)
class GlobalPool(Op):
    """The maximum or mean over all spatial axes."""

    reduction: Reduction
    keepdims: bool
    channel_axis: ChannelAxis

    def shape(self, *inputs: Shape) -> Shape:
        (shape,) = inputs
        space = (1,) * (len(shape) - 2) if self.keepdims else ()
        return image_shape(shape[0], shape[self.channel_axis], space, self.channel_axis)

    def apply(self, inputs: tuple[Array, ...], weights: dict[str, Array]) -> Array:
        (x,) = inputs
        axes = spatial_axes(x.ndim, self.channel_axis)
        y: Array = x.max(axes) if self.reduction == "max" else x.mean(axes)
        return y.reshape(self.shape(x.shape))


@dataclass(frozen=True, kw_only=True)
class _PoolLayer(Settings):
    kernel: Sizes
    stride: Sizes | None = None
    padding: Padding = "valid"
    ceil_mode: bool = False
    RANK: ClassVar[int] = 2

    def resolve(self, convention: Convention, *inputs: Value) -> Pool:
        space = spatial(one_image(inputs, self.RANK, convention), CHANNEL_AXIS[convention])
        kernel = sizes("kernel", self.kernel, self.RANK)
        stride = sizes(
            "stride", or_default(self.stride, 1 if convention in ("jax", "onnx") else kernel), self.RANK
        )
        pads = resolve_pads(self.padding, space, kernel, stride)
        if any(max(pair) >= size for pair, size in zip(pads, kernel, strict=True)):
            raise Misfit(
                "some windows would hold nothing but padding",
                setting="padding",
                help="pad by less than `kernel`",
            )
        check_padded_size(inputs[0].shape, all_axes(pads, CHANNEL_AXIS[convention]))
        return Pool(
            reduction="max",
            kernel=kernel,
            stride=stride,
            pads=pads,
            pad_value=None,
            ceil_mode=self.ceil_mode,
            channel_axis=CHANNEL_AXIS[convention],
        )


@dataclass(frozen=True, kw_only=True)
class MaxPool2dLayer(_PoolLayer):
    """The maximum of each window over height and width; padding never wins.

    `stride` defaults to the kernel in PyTorch and TensorFlow, and to 1 in JAX and ONNX. `padding` is as in
    `conv2d`. `ceil_mode` keeps a last window that overhangs the end.
    """


@dataclass(frozen=True, kw_only=True)
class MaxPool1dLayer(MaxPool2dLayer):
    """`max_pool2d` over one spatial axis."""

    RANK = 1


@dataclass(frozen=True, kw_only=True)
class MaxPool3dLayer(MaxPool2dLayer):
    """`max_pool2d` over three spatial axes."""

    RANK = 3


@dataclass(frozen=True, kw_only=True)
class AvgPool2dLayer(_PoolLayer):
    """The mean of each window over height and width, with the settings of `max_pool2d`.

    `count_include_pad` counts the padding in the divisor, as PyTorch and JAX do by default.
    """

    count_include_pad: bool | None = None

    def resolve(self, convention: Convention, *inputs: Value) -> Pool:
        counted = or_default(self.count_include_pad, convention in ("torch", "jax"))
        return replace(
            super().resolve(convention, *inputs), reduction="mean", pad_value=0.0 if counted else None
        )


@dataclass(frozen=True, kw_only=True)
class AvgPool1dLayer(AvgPool2dLayer):
    """`avg_pool2d` over one spatial axis."""

    RANK = 1


@dataclass(frozen=True, kw_only=True)
class AvgPool3dLayer(AvgPool2dLayer):
    """`avg_pool2d` over three spatial axes."""

    RANK = 3


@dataclass(frozen=True, kw_only=True)
class GlobalAvgPoolLayer(Settings):
    """The mean over all spatial axes. `keepdims` leaves them with size 1, by default in PyTorch and ONNX."""

    keepdims: bool | None = None
    REDUCTION: ClassVar[Reduction] = "mean"

    def resolve(self, convention: Convention, *inputs: Value) -> Op:
        one_image(inputs, min(max(len(inputs[0].shape) - 2, 1), 3), convention)
        axis = CHANNEL_AXIS[convention]
        return GlobalPool(
            reduction=self.REDUCTION, keepdims=or_default(self.keepdims, axis == 1), channel_axis=axis
        )


@dataclass(frozen=True, kw_only=True)
class GlobalMaxPoolLayer(GlobalAvgPoolLayer):
    """The maximum over all spatial axes, with `keepdims` as in `global_avg_pool`."""

    REDUCTION = "max"
