"""Convolutions, pools and bare pads as one thing: a window, and apart from it a border."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np

from xcheck.causes.evidence import Evidence, View
from xcheck.causes.fits.common import neighbours
from xcheck.ops import Conv, ConvTranspose, Pad, Pool
from xcheck.ops.base import ChannelAxis, Op
from xcheck.ops.pool import Reduction
from xcheck.ops.windows import PadMode, Pads, all_axes, extents, pad
from xcheck.tape.data import Array, Shape
from xcheck.weights.uses import Kernel

_FEW = 4  # Channels that are enough to tell one output from another.


@dataclass(frozen=True)
class Border:
    pads: Pads
    """For a transposed convolution, what is cropped from the full result."""
    mode: PadMode
    value: float | None
    """None leaves the padding out of a pool."""
    ceil_mode: bool = False


@dataclass(frozen=True, kw_only=True)
class Sliding:
    """Works on channels-last images. With neither weights nor a reduction, it only pads."""

    kernel: Shape
    dilation: Shape
    features: int
    stride: Shape | None = None
    """None until it is fitted."""
    groups: int = 1
    is_transposed: bool = False
    reduction: Reduction | None = None
    weights: Mapping[str, Array] = field(default_factory=dict)

    @property
    def extent(self) -> Shape:
        return extents(self.kernel, self.dilation)

    @property
    def is_bare(self) -> bool:
        return not self.weights and not self.reduction

    def ops(self, border: Border, channel_axis: ChannelAxis = -1) -> list[Op]:
        """One op, after a pad if it cannot make this border itself."""
        assert self.stride
        first = Pad(pads=all_axes(border.pads, channel_axis), mode=border.mode, value=border.value or 0.0)
        if self.is_bare:
            return [first]
        is_own = not border.value and (border.mode == "constant" or not self.reduction)
        pads = border.pads if is_own else ((0, 0),) * len(border.pads)
        op: Op
        if self.reduction:
            op = Pool(
                reduction=self.reduction, kernel=self.kernel, stride=self.stride, pads=pads,
                pad_value=border.value if is_own else None, ceil_mode=border.ceil_mode,
                channel_axis=channel_axis,
            )  # fmt: skip
        else:
            op = (ConvTranspose if self.is_transposed else Conv)(
                features=self.features, kernel=self.kernel, stride=self.stride, dilation=self.dilation,
                pads=pads, groups=self.groups, bias="bias" in self.weights, channel_axis=channel_axis,
            )  # fmt: skip
            op = replace(op, pad_mode=border.mode) if isinstance(op, Conv) else op
        return [op] if is_own else [first, op]

    def apply(self, x: Array, border: Border) -> Array:
        for op in self.ops(border):
            x = op.apply((x,), dict(self.weights))
        return x

    def dense(self, x: Array, border: Border) -> Array:
        """The result at every place."""
        if self.is_transposed:
            return pad(
                self.apply(x, replace(border, pads=((0, 0),) * len(self.kernel))), all_axes(border.pads, -1)
            )
        return replace(self, stride=(1,) * len(self.kernel)).apply(x, border)

    def part(self) -> tuple["Sliding", int]:
        """The first few output channels alone, and how many input channels they read."""
        count = min(_FEW, self.features // self.groups)
        weights = {name: value[..., :count] for name, value in self.weights.items()}
        part = replace(self, features=count, groups=1, weights=weights)
        return part, weights["kernel"].shape[-2] if weights else count

    def strides(self, space: Shape, counts: Shape) -> list[Shape]:
        """Those that could give this many outputs, the most regular first."""
        if self.stride:
            return [self.stride]
        options = [
            [s for s in range(1, n + 1) if -s < (m - 1) * s + k - n <= 2 * k + 2][:_FEW]
            for n, m, k in zip(space, counts, self.extent, strict=True)
        ]
        return sorted(product(*options), key=lambda stride: len(set(stride)))

    def borders(
        self, offset: Shape, space: Shape, counts: Shape, mode: PadMode, value: float | None
    ) -> Iterator[Border]:
        """The borders with which the middle one of `counts` windows starts at `offset`."""
        assert self.stride
        axes = list(zip(offset, space, counts, self.extent, self.stride, strict=True))
        if self.is_transposed:
            crops = [(at - m // 2, (n - 1) * s + k - m - at + m // 2) for at, n, m, k, s in axes]
            yield Border(tuple(crops), mode, value)
            return
        befores = [m // 2 * s - at for at, _, m, _, s in axes]
        afters = [(m - 1) * s + k - n - before for (_, n, m, k, s), before in zip(axes, befores, strict=True)]
        ends = list(zip(befores, afters, self.stride, strict=True))
        if not self.is_bare and any(before < 0 or after <= -s for before, after, s in ends):
            return
        # Padding that no window reaches is free; people mostly write it even.
        pads = tuple((b, b if a <= b < a + s else a if self.is_bare else max(a, 0)) for b, a, s in ends)
        yield Border(pads, mode, value)
        if self.reduction == "mean" and (mode, value) == ("constant", 0) and any(a > b for b, a in pads):
            yield Border(tuple((b, min(a, b)) for b, a in pads), mode, value, ceil_mode=True)

    def reach(self, border: Border, space: Shape) -> Pads:
        """The pads, with the overhang of `ceil_mode`."""
        op = self.ops(border)[-1]
        return op.reach((1, *space, 1)) if isinstance(op, Pool) and border.ceil_mode else border.pads


def slidings(seen: Evidence, start: Shape, end: Shape) -> Iterator[Sliding]:
    """What the reference may slide over an image of the shape `start`, going by its weights and arguments."""
    view, ones = seen.reference, (1,) * (len(start) - 2)
    convs, pools = ([side.of_kind(kind) for side in seen.sides] for kind in ("conv", "pool"))
    if any(convs):
        if not any(pools) and all(len(side.kernels) == 1 for side in seen.sides):
            yield from _convolutions(view, view.kernels[0], start, end)
    elif start[-1] != end[-1] or any(side.kernels for side in seen.sides):
        return
    elif any(pools):
        reductions: tuple[Reduction, ...] = ("max", "mean")
        theirs, ours = (_pool_kernels(side, start[1:-1]) for side in seen.sides)
        for kernel, reduction in product((k for k in theirs if k in ours), reductions):
            yield Sliding(kernel=kernel, dilation=ones, features=end[-1], reduction=reduction)
    elif _is_padding(seen):
        yield Sliding(kernel=ones, dilation=ones, features=end[-1], stride=ones)


def _is_padding(seen: Evidence) -> bool:
    """A mere slice or shift is a border only next to a window of more than one element."""

    def is_by_window(view: View) -> bool:
        around = [
            *neighbours(view.graph, view.inputs[0], forward=False),
            *neighbours(view.graph, view.result, forward=True),
        ]
        kernels = (k for at in around for k in seen.pair.uses[view.index].kernels_at.get(at, ()))
        is_pooled = any(view.graph.nodes[at].kind == "pool" for at in around)
        return is_pooled or any(len(kernel.shape) > 2 for kernel in kernels)

    if any(view.of_kind("add", "mul", "div") for view in seen.sides):
        return False
    return all(view.of_kind("pad") for view in seen.sides) or all(map(is_by_window, seen.sides))


def _pool_kernels(view: View, space: Shape) -> list[Shape]:
    rank, found = len(space), []
    for at in view.of_kind("pool"):
        node = view.nodes[at]
        constants = [view.graph.values[t] for t in node.inputs if t not in view.graph.data]
        for given in (
            *node.args.values(),
            *(value.tolist() for value in constants if value.size <= rank + 2),
        ):
            sizes = list(given) if isinstance(given, list | tuple) else [given]
            if all(type(size) is int for size in sizes):
                sizes = sizes * rank if len(sizes) == 1 else sizes
                found += [tuple(sizes[first : first + rank]) for first in range(len(sizes) - rank + 1)]
    return [kernel for kernel in dict.fromkeys(found) if min(kernel) > 0 and max(kernel) > 1]


def _convolutions(view: View, kernel: Kernel, start: Shape, end: Shape) -> Iterator[Sliding]:
    rank, features = len(start) - 2, end[-1]
    sizes = [size for axis, size in zip(kernel.role.axes, kernel.value.shape, strict=True) if axis == "k"]
    while len(sizes) > rank and 1 in sizes:
        sizes.remove(1)
    value = kernel.canonical(kernel.value).astype(np.float64)
    width, made = value.shape[-2:]
    if (
        kernel.role.flipped
        and width == start[-1]
        and features % made == 0
        and width % (features // made) == 0
    ):
        # A grouped transposed kernel lists every input, and one group's outputs.
        value = value.reshape(-1, features // made, width * made // features, made).swapaxes(1, 2)
        width, made = value.shape[1], features
    groups = start[-1] // width
    if len(sizes) != rank or made != features or start[-1] % width or features % groups:
        return
    weights = {"kernel": value.reshape(*sizes, width, features)}
    if biases := [use.value.reshape(-1) for use in view.weights("bias") if use.value.size == features]:
        weights["bias"] = biases[0]
    stated = [int(n) for n in view.numbers if 1 < n <= max(start[1:-1]) * 2 and n.is_integer()]
    flipped = {**weights, "kernel": np.flip(weights["kernel"], tuple(range(rank)))}
    for gap in [1, *stated] if max(sizes) > 1 else [1]:
        dilation = tuple(gap if size > 1 else 1 for size in sizes)
        plain = Sliding(
            kernel=tuple(sizes), dilation=dilation, features=features, groups=groups, weights=weights
        )
        options = [
            [s for s in (1, *stated, max(m // n, 1)) if abs((n - 1) * s + k - m) < 2 * k + s]
            for n, m, k in zip(start[1:-1], end[1:-1], plain.extent, strict=True)
        ]
        strides = sorted(set(product(*options)), key=lambda stride: (len(set(stride)), stride))
        if not kernel.role.flipped:
            yield plain
        if kernel.role.flipped or end[1:-1] > start[1:-1]:
            yield from (replace(plain, is_transposed=True, stride=s, weights=flipped) for s in strides)
