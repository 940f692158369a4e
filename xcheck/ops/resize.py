"""Resizing images."""

import math
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from xcheck.ops.base import CHANNEL_AXIS, ChannelAxis, Convention, Misfit, Op, Settings, Value
from xcheck.ops.checks import affordable, either, or_default, per_axis, positive, sizes
from xcheck.ops.windows import Sizes, image_shape, one_image, spatial, spatial_axes
from xcheck.tape.data import Array, Shape

Coordinates: TypeAlias = Literal["half_pixel", "asymmetric", "align_corners"]
Rounding: TypeAlias = Literal["floor", "ceil", "half_up", "half_down"]

TENSORFLOW_PHASES = 1024


@dataclass(frozen=True, kw_only=True)
class Resize(Op):
    """Samples each spatial axis in turn. A field that the method does not read keeps its default."""

    size: Shape
    method: Literal["nearest", "linear", "cubic"]
    coordinates: Coordinates
    """Output i of m lies at (i + 1/2) n/m - 1/2, at i n/m, or at i (n - 1)/(m - 1) in an input of n."""
    channel_axis: ChannelAxis
    rounding: Rounding = "half_up"
    """How `nearest` turns that place into an index."""
    antialias: bool = False
    """Widen the filter when shrinking."""
    cubic_a: float = -0.5
    exclude_outside: bool = True
    """Drop the taps that fall outside and rescale the rest, rather than repeat the border."""
    phases: int | None = None
    """Places are rounded to this many steps a pixel, as in TensorFlow's table of cubic weights."""

    def shape(self, *inputs: Shape) -> Shape:
        return image_shape(inputs[0][0], inputs[0][self.channel_axis], self.size, self.channel_axis)

    def apply(self, inputs: tuple[Array, ...], weights: dict[str, Array]) -> Array:
        (x,) = inputs
        for axis, new in zip(spatial_axes(x.ndim, self.channel_axis), self.size, strict=True):
            if self.method == "nearest":
                x = x.take(self.indices(x.shape[axis], new), axis)
            else:
                matrix = self.matrix(x.shape[axis], new).astype(x.dtype)
                x = np.moveaxis(np.tensordot(x, matrix, (axis, 1)), -1, axis)
        return x

    def _places(self, old: int, new: int) -> tuple[Array, int]:
        """As numerators and a denominator, so that ties are exact."""
        index = np.arange(new)
        if self.coordinates == "half_pixel":
            return (2 * index + 1) * old - new, 2 * new
        return (
            (index * old, new) if self.coordinates == "asymmetric" else (index * (old - 1), max(new - 1, 1))
        )

    def indices(self, old: int, new: int) -> Array:
        """The input that `nearest` copies to each output."""
        above, below = self._places(old, new)
        nudge = {"floor": 0, "ceil": 2 * below - 1, "half_up": below, "half_down": below - 1}[self.rounding]
        rounded: Array = (2 * above + nudge) // (2 * below)
        return rounded.clip(0, old - 1)

    def matrix(self, old: int, new: int) -> Array:
        """(new, old): each input's share in each output."""
        above, below = self._places(old, new)
        places = np.rint(above / below * self.phases) / self.phases if self.phases else above / below
        stretch = max(old / new, 1) if self.antialias else 1
        margin = math.ceil(2 * stretch) + 1
        t = np.abs(np.arange(-margin, old + margin) - places[:, None]) / stretch
        if self.method == "linear":
            shares = np.maximum(1 - t, 0)
        else:
            a = self.cubic_a
            near, far = ((a + 2) * t - (a + 3)) * t * t + 1, a * (((t - 5) * t + 8) * t - 4)
            shares = np.where(t < 1, near, np.where(t < 2, far, 0))
        inside: Array = shares[:, margin:-margin].copy()
        if not self.exclude_outside:
            inside[:, 0] += shares[:, :margin].sum(1)
            inside[:, -1] += shares[:, -margin:].sum(1)
        inside /= inside.sum(1, keepdims=True)
        return inside

    def equals(self, other: "Resize", shape: Shape) -> bool:
        """Whether both compute the same on an input of this shape, whatever their settings."""
        if (self.method, self.size) != (other.method, other.size):
            return False
        sample = Resize.indices if self.method == "nearest" else Resize.matrix
        return all(
            np.allclose(sample(self, old, new), sample(other, old, new), rtol=0, atol=1e-12)
            for old, new in zip(spatial(shape, self.channel_axis), self.size, strict=True)
        )


@dataclass(frozen=True, kw_only=True)
class ResizeLayer(Settings):
    """Resizes height and width to `size`, or by `scale` if that gives whole numbers.

    `method` defaults to `bilinear` in TensorFlow, else `nearest`. `nearest` takes floor(i * in / out) in
    PyTorch and the nearest pixel centre elsewhere, with ties going down only in ONNX. `bicubic` has a = -0.75
    in ONNX, and in PyTorch without `antialias`; else -0.5. Only JAX has `antialias` by default.
    `align_corners` puts the corner pixels' centres on each other.
    """

    size: Sizes | None = None
    scale: float | tuple[float, ...] | None = None
    method: Literal["nearest", "bilinear", "bicubic"] | None = None
    align_corners: bool = False
    antialias: bool | None = None

    def resolve(self, convention: Convention, *inputs: Value) -> Op:
        space = spatial(one_image(inputs, 2, convention), CHANNEL_AXIS[convention])
        method = self.method or ("bilinear" if convention == "tensorflow" else "nearest")
        if (method == "nearest") + self.align_corners + bool(self.antialias) > 1:
            raise Misfit(
                "only one of `nearest`, `align_corners` and `antialias` can be used at a time",
                setting="align_corners" if self.align_corners else "antialias",
                help="set `method` to `bilinear` or `bicubic`, with at most one of the other two",
            )
        op = Resize(
            size=self._size(space),
            method="nearest",
            channel_axis=CHANNEL_AXIS[convention],
            coordinates="align_corners" if self.align_corners else "half_pixel",
        )
        if method == "nearest":
            if convention == "torch":
                return replace(op, coordinates="asymmetric", rounding="floor")
            return replace(op, rounding="half_down") if convention == "onnx" else op
        for old, new in zip(space, op.size, strict=True):
            affordable(8 * old * new, "its filter's tables")
        antialias = or_default(self.antialias, convention == "jax" and not self.align_corners)
        op = replace(op, method="linear" if method == "bilinear" else "cubic", antialias=antialias)
        return in_style_of(convention, op)

    def _size(self, space: Shape) -> Shape:
        either(size=self.size, scale=self.scale)
        if self.size is not None:
            return sizes("size", self.size, 2)
        scales = per_axis("scale", or_default(self.scale, 1.0), 2)
        exact = [old * positive("scale", scale) for old, scale in zip(space, scales, strict=True)]
        if any(not math.isclose(new, round(new)) for new in exact):
            raise Misfit(
                f"`scale` gives a size of {exact}, which frameworks round and sample differently",
                setting="scale",
                help="write `size` instead",
            )
        return tuple(map(round, exact))


def in_style_of(convention: Convention, op: Resize) -> Resize:
    """A linear or cubic resize with the details that this framework gives it."""
    repeats = convention == "onnx" or (convention == "torch" and not op.antialias)
    if op.method == "linear":
        return replace(op, exclude_outside=not repeats)
    tabled = convention == "tensorflow" and not op.antialias and op.coordinates == "half_pixel"
    phases = TENSORFLOW_PHASES if tabled else None
    return replace(op, exclude_outside=not repeats, cubic_a=-0.75 if repeats else -0.5, phases=phases)
