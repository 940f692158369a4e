"""The ends of two models: giving both the same inputs, and pairing their outputs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from xcheck.engine.layout import Layout, channel_orders
from xcheck.engine.links import Link
from xcheck.engine.measure import distance
from xcheck.engine.runs import Run
from xcheck.engine.tally import Tally
from xcheck.errors import XcheckError
from xcheck.tape.data import Array, Shape, is_inexact
from xcheck.tape.protocol import About, Inputs
from xcheck.tape.trees import input_arrays, map_inputs


@dataclass(frozen=True)
class Images:
    """How images move from the reference's layout to the port's."""

    to_first: bool | None = None
    """None if they stay as they are."""
    any_rank: bool = False

    @classmethod
    def between(
        cls, abouts: tuple[About, About], stated: tuple[str | None, str | None], inputs: Inputs
    ) -> "Images":
        reference, port = (
            about.channels_first if layout is None else layout == "channels_first"
            for about, layout in zip(abouts, stated, strict=True)
        )
        if None not in (reference, port):
            return cls(None if reference == port else port, any(stated))
        given = [array.shape for array in input_arrays(inputs).values()]
        for images in (cls(), cls(True), cls(False)):
            if all(map(_fits, (images.layout(shape).port for shape in given), abouts[1].input_shapes)):
                return images
        return cls()

    def layout(self, shape: Shape) -> Layout:
        if self.to_first is None or not (len(shape) == 4 or (self.any_rank and len(shape) > 2)):
            return Layout.same(shape)
        return Layout.transposing(shape, channel_orders(len(shape))[not self.to_first])

    def of(self, array: Array) -> Layout:
        return (
            self.layout(array.shape)
            if is_inexact(array) or array.dtype == np.uint8
            else Layout.same(array.shape)
        )

    def for_port(self, inputs: Inputs) -> Inputs:
        return map_inputs(inputs, lambda _, array: np.asarray(self.of(array).to_port(array), order="C"))


def checked(inputs: Inputs, tally: Tally) -> Inputs:
    """Inputs that cannot show a fault are pointed out."""

    def check(name: str, array: Array) -> Array:
        if array.dtype.kind not in "biufc":
            raise XcheckError(f"input {name} holds {array.dtype}; only numbers can be compared")
        if not array.size:
            raise XcheckError(f"input {name} is empty: its shape is {array.shape}")
        if not np.isfinite(array).any():
            raise XcheckError(f"input {name} holds only NaN or infinity, so nothing could be compared")
        if array.size > 1 and array.min() == array.max():
            hidden = "a mask that masks nothing" if array.flat[0] == 1 else "a constant"
            tally.warnings.append(f"input {name} is all {array.flat[0]}: {hidden} cannot show every fault")
        return array

    if not input_arrays(inputs):
        raise XcheckError("the inputs hold no array\nhelp: give NumPy arrays or the framework's tensors")
    return map_inputs(inputs, check)


def in_float32(inputs: Inputs) -> Inputs | None:
    """For models that do not take NumPy's default of 64 bits. None if no input has them."""
    narrower = {np.dtype(np.float64): np.float32, np.dtype(np.complex128): np.complex64}
    if not any(array.dtype in narrower for array in input_arrays(inputs).values()):
        return None
    return map_inputs(
        inputs, lambda _, array: array.astype(narrower.get(array.dtype, array.dtype), copy=False)
    )


def input_links(reference: Run, port: Run, images: Images) -> list[Link]:
    """Ids and masks get no link: they are the same on both sides, and are never probed."""
    ours = port.graph.tape.inputs
    return [
        Link(tensor, ours[name], images.of(reference.graph.values[tensor]), "input")
        for name, tensor in reference.graph.tape.inputs.items()
        if name in ours and tensor in reference.graph.signals and ours[name] in port.graph.signals
    ]


def output_names(reference: Run, port: Run, tally: Tally) -> dict[str, str]:
    """By name, then by position, then by size. The reference's name comes first."""
    theirs, ours = (
        {name: run.graph.values[tensor].size for name, tensor in run.graph.tape.outputs.items()}
        for run in (reference, port)
    )
    is_named = theirs.keys() != ours.keys()
    paired = {name: name for name in theirs if name in ours and not (is_named and name[:1].isdigit())}
    left, right = ([name for name in names if name not in paired] for names in (theirs, ours))
    if len(left) != len(right) or sorted(theirs[name] for name in left) == sorted(
        ours[name] for name in right
    ):
        for name in list(left):
            if (other := next((other for other in right if ours[other] == theirs[name]), None)) is not None:
                paired[name] = other
                left.remove(name)
                right.remove(other)
    if len(left) == len(right) or not paired:
        paired |= zip(left, right, strict=False)
    for run, rest in ((reference, theirs.keys() - paired), (port, ours.keys() - paired.values())):
        if rest and port.graph.tape.failure is None:
            tally.not_compared.append(f"the outputs {', '.join(sorted(rest))} that only {run.name} returns")
    if not paired and port.graph.tape.failure is None:
        raise XcheckError(f"{port.name if theirs else reference.name} returns no tensor")
    return paired


def output_link(
    reference: Run, port: Run, names: tuple[str, str], images: Images, value: Callable[[int], Array]
) -> Link:
    """A 4-D output need not be an image, so it may also agree untransposed."""
    theirs, ours = reference.graph.tape.outputs[names[0]], port.graph.tape.outputs[names[1]]
    expected, shape = reference.graph.values[theirs], port.graph.values[ours].shape
    options = [images.layout(expected.shape), Layout.same(expected.shape)]
    if expected.squeeze().shape == tuple(size for size in shape if size != 1):
        options.append(Layout(expected.shape, shape, (expected.size,), (0,)))
    fitting = [layout for layout in options if layout.port == shape] or options[:1]
    best = min(fitting, key=lambda layout: distance(expected, layout.to_reference(value(ours))))
    return Link(theirs, ours, best, "declared")


def _fits(shape: Shape, declared: tuple[int | None, ...]) -> bool:
    return len(shape) == len(declared) and all(b in (None, a) for a, b in zip(shape, declared, strict=True))
