"""Convolutions of any rank."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from xcheck.ops.base import (
    CHANNEL_AXIS,
    ChannelAxis,
    Convention,
    Misfit,
    Op,
    Settings,
    Slot,
    Value,
    bias_slot,
    kernel_slot,
)
from xcheck.ops.checks import at_least, divides, or_default, sizes
from xcheck.ops.linear import project
from xcheck.ops.windows import (
    Padding,
    PadMode,
    Pads,
    Sizes,
    all_axes,
    check_reach,
    extents,
    image_shape,
    one_image,
    pad,
    positions,
    resolve_pads,
    spatial,
    stated_pads,
    taps,
)
from xcheck.tape.data import Array, Shape


@dataclass(frozen=True, kw_only=True)
class Convolution(Op):
    """The kernel is (*spatial, in / groups, out); its outputs are ordered by group."""

    features: int
    kernel: Shape
    stride: Shape
    dilation: Shape
    pads: Pads
    groups: int
    bias: bool
    channel_axis: ChannelAxis

    @property
    def extent(self) -> Shape:
        return extents(self.kernel, self.dilation)

    def _slots(self, shape: Shape, taps_per_output: float) -> dict[str, Slot]:
        width = shape[self.channel_axis] // self.groups
        kernel = kernel_slot(*self.kernel, width, self.features, fan_in=width * taps_per_output)
        return {"kernel": kernel} | ({"bias": bias_slot(self.features)} if self.bias else {})

    def _mix(self, x: Array, matrix: Array) -> Array:
        """One tap's work on the last axis."""
        if self.groups == 1:
            return project(x, matrix)
        width = len(matrix)
        rows, blocks = x.reshape(-1, self.groups, width), matrix.reshape(width, self.groups, -1)
        y: Array = (
            rows * blocks[0] if width == 1 else (rows.swapaxes(0, 1) @ blocks.swapaxes(0, 1)).swapaxes(0, 1)
        )
        return y.reshape(*x.shape[:-1], -1)

    def _finish(self, y: Array, weights: dict[str, Array]) -> Array:
        return np.moveaxis(y + weights["bias"] if self.bias else y, -1, self.channel_axis)


@dataclass(frozen=True, kw_only=True)
class Conv(Convolution):
    """y[i] = sum over t of padded[i * stride + t * dilation] @ kernel[t], plus the bias."""

    pad_mode: PadMode = "constant"

    def shape(self, *inputs: Shape) -> Shape:
        counts = positions(spatial(inputs[0], self.channel_axis), self.extent, self.stride, self.pads)
        return image_shape(inputs[0][0], self.features, counts, self.channel_axis)

    def slots(self, *inputs: Shape) -> dict[str, Slot]:
        return self._slots(inputs[0], math.prod(self.kernel))

    def apply(self, inputs: tuple[Array, ...], weights: dict[str, Array]) -> Array:
        counts = spatial(self.shape(inputs[0].shape), self.channel_axis)
        x = np.moveaxis(inputs[0], self.channel_axis, -1)
        x = np.ascontiguousarray(pad(x, all_axes(self.pads, -1), self.pad_mode))
        y = np.zeros((len(x), *counts, self.features), np.result_type(x, weights["kernel"]))
        for tap, index in taps(self.kernel, self.stride, self.dilation, counts):
            y += self._mix(x[index], weights["kernel"][tap])
        return self._finish(y, weights)


@dataclass(frozen=True, kw_only=True)
class ConvTranspose(Convolution):
    """full[i * stride + t * dilation] += x[i] @ kernel[t]; then `pads` are cropped off and the bias added.

    A negative pad extends the result with zeros, as an output padding does.
    """

    def full(self, shape: Shape) -> Shape:
        axes = zip(spatial(shape, self.channel_axis), self.stride, self.extent, strict=True)
        return tuple((n - 1) * s + k for n, s, k in axes)

    def shape(self, *inputs: Shape) -> Shape:
        space = tuple(n - sum(pair) for n, pair in zip(self.full(inputs[0]), self.pads, strict=True))
        if min(space) < 1:
            raise Misfit("the padding crops away the whole output", setting="padding", help="crop less")
        return image_shape(inputs[0][0], self.features, space, self.channel_axis)

    def slots(self, *inputs: Shape) -> dict[str, Slot]:
        return self._slots(inputs[0], max(math.prod(self.kernel) / math.prod(self.stride), 1))

    def apply(self, inputs: tuple[Array, ...], weights: dict[str, Array]) -> Array:
        x = np.ascontiguousarray(np.moveaxis(inputs[0], self.channel_axis, -1))
        y = np.zeros(
            (len(x), *self.full(inputs[0].shape), self.features), np.result_type(x, weights["kernel"])
        )
        for tap, index in taps(self.kernel, self.stride, self.dilation, x.shape[1:-1]):
            y[index] += self._mix(x, weights["kernel"][tap])
        return self._finish(pad(y, all_axes(tuple((-a, -b) for a, b in self.pads), -1)), weights)


@dataclass(frozen=True, kw_only=True)
class _Sliding(Settings):
    kernel: Sizes
    stride: Sizes = 1
    padding: Padding | None = None
    dilation: Sizes = 1
    bias: bool = True
    RANK: ClassVar[int]

    def _window(self) -> tuple[Shape, Shape, Shape]:
        kernel, stride = sizes("kernel", self.kernel, self.RANK), sizes("stride", self.stride, self.RANK)
        return kernel, stride, sizes("dilation", self.dilation, self.RANK)

    def _padding(self, convention: Convention) -> Padding:
        default: Padding = "same" if convention == "jax" else "valid"
        return or_default(self.padding, default)

    def _conv(self, convention: Convention, shape: Shape, features: int, groups: int, mode: PadMode) -> Conv:
        kernel, stride, dilation = self._window()
        space = spatial(shape, CHANNEL_AXIS[convention])
        pads = resolve_pads(self._padding(convention), space, extents(kernel, dilation), stride)
        check_reach(pads, space, mode)
        return Conv(
            features=features,
            kernel=kernel,
            stride=stride,
            dilation=dilation,
            pads=pads,
            groups=groups,
            bias=self.bias,
            channel_axis=CHANNEL_AXIS[convention],
            pad_mode=mode,
        )


@dataclass(frozen=True, kw_only=True)
class _Grouped(_Sliding):
    features: int
    groups: int = 1

    def _image(self, convention: Convention, inputs: tuple[Value, ...]) -> Shape:
        shape = one_image(inputs, self.RANK, convention)
        divides("groups", self.groups, shape[CHANNEL_AXIS[convention]], "input channels")
        divides("groups", self.groups, at_least("features", self.features), "features")
        return shape


@dataclass(frozen=True, kw_only=True)
class Conv2dLayer(_Grouped):
    """A convolution over height and width, to `features` channels.

    `kernel`, `stride` and `dilation` are a number, or one for each axis. `padding` is `same` (TensorFlow's
    rule), `valid`, a number, or for each axis a number or [before, after]; its default is `same` in JAX,
    else `valid`. `padding_mode` fills the border as `pad` does.
    """

    padding_mode: PadMode = "constant"
    RANK = 2

    def resolve(self, convention: Convention, *inputs: Value) -> Op:
        shape = self._image(convention, inputs)
        return self._conv(convention, shape, self.features, self.groups, self.padding_mode)


@dataclass(frozen=True, kw_only=True)
class Conv1dLayer(Conv2dLayer):
    """`conv2d` over one spatial axis."""

    RANK = 1


@dataclass(frozen=True, kw_only=True)
class Conv3dLayer(Conv2dLayer):
    """`conv2d` over three spatial axes."""

    RANK = 3


@dataclass(frozen=True, kw_only=True)
class DepthwiseConv2dLayer(_Sliding):
    """`conv2d` with one group for each input channel, which gives `multiplier` output channels."""

    multiplier: int = 1
    RANK = 2

    def resolve(self, convention: Convention, *inputs: Value) -> Op:
        shape = one_image(inputs, self.RANK, convention)
        channels = shape[CHANNEL_AXIS[convention]]
        features = channels * at_least("multiplier", self.multiplier)
        return self._conv(convention, shape, features, channels, "constant")


@dataclass(frozen=True, kw_only=True)
class DepthwiseConv1dLayer(DepthwiseConv2dLayer):
    """`depthwise_conv2d` over one spatial axis."""

    RANK = 1


@dataclass(frozen=True, kw_only=True)
class ConvTranspose2dLayer(_Grouped):
    """A transposed convolution over height and width, with the settings of `conv2d`.

    `same` gives n * stride outputs. A number is cropped from each end of the full result, except in JAX,
    where it pads the stretched input and so crops kernel - 1 - padding. In JAX and TensorFlow `valid` gives
    at least n * stride outputs. `output_padding`, less than the stride, lengthens the end.
    """

    output_padding: Sizes | None = None
    RANK = 2

    def resolve(self, convention: Convention, *inputs: Value) -> Op:
        self._image(convention, inputs)
        kernel, stride, dilation = self._window()
        extra = sizes("output_padding", or_default(self.output_padding, 0), self.RANK, least=0)
        if any(more >= step for more, step in zip(extra, stride, strict=True)):
            raise Misfit(
                "`output_padding` must be less than the stride",
                setting="output_padding",
                help="lengthen the result further with `pad`",
            )
        crops = self._crops(convention, extents(kernel, dilation), stride)
        return ConvTranspose(
            features=self.features,
            kernel=kernel,
            stride=stride,
            dilation=dilation,
            groups=self.groups,
            pads=tuple((before, after - more) for (before, after), more in zip(crops, extra, strict=True)),
            bias=self.bias,
            channel_axis=CHANNEL_AXIS[convention],
        )

    def _crops(self, convention: Convention, extent: Shape, stride: Shape) -> Pads:
        padding = self._padding(convention)
        if padding == "same":
            if self.output_padding is not None:
                raise Misfit(
                    "`same` already fixes the output's size at n * stride",
                    setting="output_padding",
                    help="remove `output_padding`, or give `padding` as numbers",
                )
            return same_crops(extent, stride)
        if padding == "valid":
            lengthens = CHANNEL_AXIS[convention] == -1 and self.output_padding is None
            return valid_crops(extent, stride) if lengthens else stated_pads(0, self.RANK)
        pads = stated_pads(padding, self.RANK)
        return opposite_pads(pads, extent) if convention == "jax" else pads


def same_crops(extent: Shape, stride: Shape) -> Pads:
    spare = [k - s for k, s in zip(extent, stride, strict=True)]
    return tuple((max(total, 0) // 2, total - max(total, 0) // 2) for total in spare)


def valid_crops(extent: Shape, stride: Shape) -> Pads:
    """As in JAX and TensorFlow."""
    return tuple((0, min(k - s, 0)) for k, s in zip(extent, stride, strict=True))


def opposite_pads(pads: Pads, extent: Shape) -> Pads:
    """Turns crops of the full result into pads of the stretched input, and back."""
    return tuple((k - 1 - before, k - 1 - after) for (before, after), k in zip(pads, extent, strict=True))


@dataclass(frozen=True, kw_only=True)
class ConvTranspose1dLayer(ConvTranspose2dLayer):
    """`conv_transpose2d` over one spatial axis."""

    RANK = 1


@dataclass(frozen=True, kw_only=True)
class ConvTranspose3dLayer(ConvTranspose2dLayer):
    """`conv_transpose2d` over three spatial axes."""

    RANK = 3
