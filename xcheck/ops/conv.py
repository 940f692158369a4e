"""Convolutions of any rank."""

import math
from dataclasses import dataclass

import numpy as np

from xcheck.ops.base import (
    ChannelAxis,
    Misfit,
    Op,
    Slot,
    bias_slot,
    kernel_slot,
)
from xcheck.ops.linear import project
from xcheck.ops.windows import (
    PadMode,
    Pads,
    all_axes,
    extents,
    image_shape,
    pad,
    positions,
    spatial,
    taps,
)
from xcheck.tape.data import Array, Shape

_FEW_INPUTS = 256
"""Up to this many inputs a window, one product of whole patches beats a thin one for each tap."""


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
        kernel, places = weights["kernel"], taps(self.kernel, self.stride, self.dilation, counts)
        if self.groups == 1 and kernel.size <= _FEW_INPUTS * self.features:
            patches = np.concatenate([x[index] for _, index in places], axis=-1)
            return self._finish(project(patches, kernel.reshape(-1, self.features)), weights)
        y = np.zeros((len(x), *counts, self.features), np.result_type(x, kernel))
        for tap, index in places:
            y += self._mix(x[index], kernel[tap])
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


def same_crops(extent: Shape, stride: Shape) -> Pads:
    spare = [k - s for k, s in zip(extent, stride, strict=True)]
    return tuple((max(total, 0) // 2, total - max(total, 0) // 2) for total in spare)


def valid_crops(extent: Shape, stride: Shape) -> Pads:
    """As in JAX and TensorFlow."""
    return tuple((0, min(k - s, 0)) for k, s in zip(extent, stride, strict=True))


def opposite_pads(pads: Pads, extent: Shape) -> Pads:
    """Turns crops of the full result into pads of the stretched input, and back."""
    return tuple((k - 1 - before, k - 1 - after) for (before, after), k in zip(pads, extent, strict=True))
