"""What convolution, pooling and padding share: image layouts, pads and sliding windows."""

import math
from collections.abc import Iterator
from typing import Literal, TypeAlias

import numpy as np

from xcheck.ops.base import CHANNEL_AXIS, ChannelAxis, Convention, Misfit, Value
from xcheck.ops.checks import affordable, at_least, floats, has_rank, only
from xcheck.tape.data import Array, Shape

Pads: TypeAlias = tuple[tuple[int, int], ...]
"""Before and after, for each axis."""
PadMode: TypeAlias = Literal["constant", "reflect", "symmetric", "edge", "wrap"]
Sizes: TypeAlias = int | tuple[int, ...]
Amounts: TypeAlias = int | tuple[int | tuple[int, int], ...]
Padding: TypeAlias = Literal["same", "valid"] | Amounts


def one_image(inputs: tuple[Value, ...], rank: int, convention: Convention) -> Shape:
    shape = floats(only(inputs))
    space = ("length", "height, width", "depth, height, width")[rank - 1]
    axes = f"channels, {space}" if CHANNEL_AXIS[convention] == 1 else f"{space}, channels"
    has_rank(shape, rank + 2, f"batch, {axes}, as in {convention}")
    return shape


def spatial_axes(rank: int, channel_axis: ChannelAxis) -> tuple[int, ...]:
    """Of a tensor with `rank` axes in all."""
    return tuple(range(2, rank) if channel_axis == 1 else range(1, rank - 1))


def spatial(shape: Shape, channel_axis: ChannelAxis) -> Shape:
    return shape[2:] if channel_axis == 1 else shape[1:-1]


def image_shape(batch: int, channels: int, space: Shape, channel_axis: ChannelAxis) -> Shape:
    return (batch, channels, *space) if channel_axis == 1 else (batch, *space, channels)


def all_axes(pads: Pads, channel_axis: ChannelAxis) -> Pads:
    return ((0, 0), (0, 0), *pads) if channel_axis == 1 else ((0, 0), *pads, (0, 0))


def extents(kernel: Shape, dilation: Shape) -> Shape:
    return tuple((size - 1) * gap + 1 for size, gap in zip(kernel, dilation, strict=True))


def same_pads(space: Shape, extent: Shape, stride: Shape) -> Pads:
    """TensorFlow's rule: ceil(n / stride) outputs, with an odd pad's extra element at the end."""
    totals = [max((n - 1) // s * s + k - n, 0) for n, k, s in zip(space, extent, stride, strict=True)]
    return tuple((total // 2, total - total // 2) for total in totals)


def stated_pads(amounts: Amounts, count: int) -> Pads:
    entries = amounts if isinstance(amounts, tuple) else (amounts,) * count
    if len(entries) != count:
        raise Misfit(
            f"`padding` has {len(entries)} entries, for {count} spatial axes",
            setting="padding",
            help="write one number, or for each axis a number or a pair [before, after]",
        )
    pairs = [entry if isinstance(entry, tuple) else (entry, entry) for entry in entries]
    return tuple((at_least("padding", before, 0), at_least("padding", after, 0)) for before, after in pairs)


def resolve_pads(padding: Padding, space: Shape, extent: Shape, stride: Shape) -> Pads:
    if padding == "same":
        return same_pads(space, extent, stride)
    return stated_pads(0 if padding == "valid" else padding, len(space))


def check_reach(pads: Pads, shape: Shape, mode: PadMode) -> None:
    """Frameworks agree on a mirrored or wrapped border only while it copies each element once."""
    for pair, size in zip(pads, shape, strict=True):
        if mode not in ("constant", "edge") and max(pair) > (most := size - (mode == "reflect")):
            raise Misfit(
                f"`{mode}` cannot pad an axis of size {size} by {max(pair)}",
                setting="padding",
                help=f"pad by at most {most}",
            )


def check_padded_size(shape: Shape, pads: Pads) -> None:
    affordable(math.prod(n + sum(pair) for n, pair in zip(shape, pads, strict=True)), "the padded input")


def positions(space: Shape, extent: Shape, stride: Shape, pads: Pads) -> Shape:
    """How many windows fit along each axis."""
    padded = [n + sum(pair) for n, pair in zip(space, pads, strict=True)]
    if any(n < k for n, k in zip(padded, extent, strict=True)):
        raise Misfit(
            f"a window of {list(extent)} does not fit in an input of {padded}, padding included",
            setting="kernel",
            help="use a smaller kernel, more padding or a larger input",
        )
    return tuple((n - k) // s + 1 for n, k, s in zip(padded, extent, stride, strict=True))


def pad(x: Array, pads: Pads, mode: PadMode = "constant", value: float = 0.0) -> Array:
    """A negative amount crops; a border is copied from what is left."""
    if mode != "constant":
        left = pad(x, tuple((min(a, 0), min(b, 0)) for a, b in pads))
        return np.pad(left, np.maximum(pads, 0), mode)
    if any(max(pair) > 0 for pair in pads):
        x = np.pad(x, np.maximum(pads, 0), constant_values=value)
    return x[tuple(slice(max(-a, 0), n + min(b, 0)) for n, (a, b) in zip(x.shape, pads, strict=True))]


def taps(
    kernel: Shape, stride: Shape, dilation: Shape, counts: Shape
) -> Iterator[tuple[Shape, tuple[slice, ...]]]:
    """Each place in the window, with the index of what it meets in a channels-last image."""
    for tap in np.ndindex(*kernel):
        axes = zip(tap, stride, dilation, counts, strict=True)
        yield tap, (slice(None), *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, s, d, n in axes))
