"""The settings of convolutions."""

import math
from dataclasses import dataclass
from typing import ClassVar

from xcheck.ops.base import (
    CHANNEL_AXIS,
    Convention,
    Misfit,
    Op,
    Settings,
    Value,
)
from xcheck.ops.checks import affordable, at_least, divides, or_default, sizes
from xcheck.ops.conv import Conv, ConvTranspose, opposite_pads, same_crops, valid_crops
from xcheck.ops.windows import (
    Padding,
    PadMode,
    Pads,
    Sizes,
    all_axes,
    check_padded_size,
    check_reach,
    extents,
    one_image,
    resolve_pads,
    spatial,
    stated_pads,
)
from xcheck.tape.data import Shape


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
        check_padded_size(shape, all_axes(pads, CHANNEL_AXIS[convention]))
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
        shape = self._image(convention, inputs)
        kernel, stride, dilation = self._window()
        extra = sizes("output_padding", or_default(self.output_padding, 0), self.RANK, least=0)
        if any(more >= step for more, step in zip(extra, stride, strict=True)):
            raise Misfit(
                "`output_padding` must be less than the stride",
                setting="output_padding",
                help="lengthen the result further with `pad`",
            )
        crops = self._crops(convention, extents(kernel, dilation), stride)
        op = ConvTranspose(
            features=self.features,
            kernel=kernel,
            stride=stride,
            dilation=dilation,
            groups=self.groups,
            pads=tuple((before, after - more) for (before, after), more in zip(crops, extra, strict=True)),
            bias=self.bias,
            channel_axis=CHANNEL_AXIS[convention],
        )
        affordable(shape[0] * self.features * math.prod(op.full(shape)), "the result before cropping")
        return op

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


@dataclass(frozen=True, kw_only=True)
class ConvTranspose1dLayer(ConvTranspose2dLayer):
    """`conv_transpose2d` over one spatial axis."""

    RANK = 1


@dataclass(frozen=True, kw_only=True)
class ConvTranspose3dLayer(ConvTranspose2dLayer):
    """`conv_transpose2d` over three spatial axes."""

    RANK = 3
