"""What the writers of convolution, pooling and resizing share."""

import math
from collections.abc import Callable, Iterable
from itertools import product
from typing import TypeVar

import numpy as np

from xcheck.ops import ConvTranspose, Pool, Resize
from xcheck.ops.base import ChannelAxis
from xcheck.ops.conv import Convolution
from xcheck.ops.windows import PadMode, Pads, all_axes, spatial, spatial_axes
from xcheck.spec.draft import Draft, Inexpressible
from xcheck.tape.data import Array, Shape

T = TypeVar("T")


def is_padded(pads: Pads) -> bool:
    return any(map(any, pads))


def pad_image(
    d: Draft, x: str, channel_axis: ChannelAxis, pads: Pads, mode: PadMode, value: float = 0.0
) -> str:
    """Pad the spatial axes of `x`, which is the draft's input in the framework's own layout."""
    pads = all_axes(pads, d.writer.channel_axis)
    return d.writer.pad(d, x, d.own_shape(channel_axis), pads, mode, value) if is_padded(pads) else x


def gathered_pad(d: Draft, x: str, shape: Shape, pads: Pads, mode: PadMode) -> str:
    d.note(f"gathered: {d.writer.title} cannot pad these axes in mode {mode}")
    for axis, (size, pair) in enumerate(zip(shape, pads, strict=True)):
        if any(pair):
            x = d.writer.take(x, np.pad(np.arange(size), pair, mode).tolist(), axis)
    return x


def channels_first_kernel(op: Convolution) -> Callable[[Array], Array]:
    """PyTorch's and ONNX's layout: (out, in / groups, ...), or (in, out / groups, ...) if transposed."""

    def arrange(kernel: Array) -> Array:
        if not isinstance(op, ConvTranspose):
            return np.moveaxis(kernel, (-1, -2), (0, 1))
        grouped = np.moveaxis(kernel.reshape(*kernel.shape[:-1], op.groups, -1), (-2, -3, -1), (0, 1, 2))
        return grouped.reshape(-1, *grouped.shape[2:])

    return arrange


def flipped(kernel: Array) -> Array:
    return np.flip(kernel, tuple(range(kernel.ndim - 2)))


def crops_and_extension(op: ConvTranspose) -> tuple[Pads, Shape]:
    """The pads as amounts to crop, and an output padding."""
    if any(before < 0 or after <= -step for (before, after), step in zip(op.pads, op.stride, strict=True)):
        raise Inexpressible("this transposed convolution reaches further than an output padding can")
    return tuple((a, max(b, 0)) for a, b in op.pads), tuple(max(-after, 0) for _, after in op.pads)


def padded_pool(d: Draft, op: Pool, x: str, pool: Callable[[str], str]) -> str:
    """Any pool, from one that takes whole windows only."""
    overhang, nothing = op.overhang(d.shape), -math.inf if op.reduction == "max" else 0.0

    def whole(x: str, border: float) -> str:
        if border == nothing:
            return pool(pad_image(d, x, op.channel_axis, op.reach(d.shape), "constant", border))
        x = pad_image(d, x, op.channel_axis, op.pads, "constant", border)
        return pool(pad_image(d, x, op.channel_axis, overhang, "constant", nothing))

    d.note(f"padded first: {d.writer.title}'s pool cannot treat the border this way")
    pooled = whole(x, nothing if op.pad_value is None else op.pad_value)
    if op.reduction == "max" or (op.pad_value is not None and not is_padded(overhang)):
        return pooled
    d.note("divided by the share of each window that counts")
    return f"{pooled} / {whole(d.writer.function('ones_like', x), float(op.pad_value is not None))}"


def plain_resize(op: Resize) -> Resize:
    """The same size and method, with every other setting at its most common."""
    return Resize(size=op.size, method=op.method, coordinates="half_pixel", channel_axis=op.channel_axis)


def first_match(d: Draft, op: Resize, forms: Iterable[tuple[Resize, T]]) -> T | None:
    """What comes with the first of a framework's resizes that computes the op; an identical one wins."""
    if len(op.size) != 2:
        raise Inexpressible("only resizes of height and width are written")
    for form, found in sorted(forms, key=lambda pair: pair[0] != op):
        if form.equals(op, d.shape) and (d.brief or _ties_are_safe(form, d.shape)):
            return found
    return None


def _ties_are_safe(op: Resize, shape: Shape) -> bool:
    """Frameworks find the nearest pixel in floating point, where an exact tie can fall on either side."""
    if op.method != "nearest":
        return True
    for (old, new), real in product(zip(spatial(shape, op.channel_axis), op.size, strict=True), "fd"):
        n, m = np.array([old, new], real)
        index = np.arange(new, dtype=real) + (0.5 if op.coordinates == "half_pixel" else 0)
        for places in (index * (n / m), index / (m / n), index * n / m, index * n * (1 / m)):
            below = np.ceil(places) - 1 if op.rounding == "half_down" else np.floor(places)
            if not np.array_equal(below, op.indices(old, new)):
                return False
    return True


def gathered_resize(d: Draft, op: Resize) -> str:
    """The resize of a framework that has no stock form of it."""
    if op.method != "nearest":
        details = [f"{op.coordinates} coordinates", *["antialiasing"] * op.antialias]
        details += [f"a = {op.cubic_a}"] * (op.method == "cubic") + ["tabulated weights"] * bool(op.phases)
        details.append("rescaled borders" if op.exclude_outside else "repeated borders")
        raise Inexpressible(f"{d.writer.title} has no {op.method} resize with {', '.join(details)}")
    d.note(f"gathered: {d.writer.title}'s resize picks other pixels")
    x = d.x
    for axis, new in zip(spatial_axes(d.rank, op.channel_axis), op.size, strict=True):
        x = d.writer.take(x, op.indices(d.shape[axis], new).tolist(), axis)
    return x
