"""The same change of size by another rule."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import get_args

from xcheck.causes.evidence import Evidence, Formula, Sample, View
from xcheck.causes.fits.common import ELEMENTWISE, NEAR, code, has_only, noise, port_channels, recorded
from xcheck.causes.fits.windows import Frame, frames, images
from xcheck.causes.registry import Diagnosis, cause
from xcheck.engine.measure import relative
from xcheck.ops import Resize
from xcheck.ops.resize import TENSORFLOW_PHASES, Coordinates, Rounding
from xcheck.ops.windows import image_shape
from xcheck.tape.data import Shape

_PLACES = {
    "half_pixel": "half-pixel centres",
    "asymmetric": "places counted from the corner (i * in / out)",
    "align_corners": "aligned corners",
}
_ROUNDED = {"floor": "rounded down", "ceil": "rounded up", "half_down": "with ties going down"}


@cause("resize-convention")
def other_resize(seen: Evidence) -> Diagnosis | None:
    """A resize samples by another method or at other places.

    `F.interpolate` and `UpSampling2D` default to nearest, and `tf.image.resize` to bilinear. PyTorch's
    `nearest` rounds i * in / out down; JAX's and Keras's are its `nearest-exact`, and all agree only when
    enlarging by a whole number. `align_corners=True` and TensorFlow 1's defaults are not the half-pixel
    centres of the others. Only JAX antialiases by default, and bicubic has a = -0.75 in PyTorch and ONNX but
    -0.5 in JAX and Keras. The error runs from 0.1 (bicubic) to above 1 (nearest).

    Set `mode`, `align_corners` and `antialias` in PyTorch; `method` and `antialias` in JAX, or use
    `scale_and_translate`; `interpolation` in Keras, or `tf.compat.v1.image`; and
    `coordinate_transformation_mode` and `nearest_mode` in ONNX.
    """
    if not has_only(seen, ELEMENTWISE | {"resize", "matmul", "pad", "pool"}) or len(seen.inputs) != 1:
        return None
    if any(view.graph.weights_of(view.positions) for view in seen.sides):
        return None
    # A strided slice is also a nearest resize, and an average pool a linear one, but nobody means them so.
    is_resize = recorded(seen.reference).size > seen.inputs[0].size or any(
        view.of_kind("resize") or (view.of_kind("matmul") and not view.of_kind("pool")) for view in seen.sides
    )
    if not is_resize or recorded(seen.reference).size != recorded(seen.port).size:
        return None
    # Products with matrices of shares, as in JAX, leave the axes in any order.
    for frame in frames(seen, in_any_order=bool(seen.reference.of_kind("matmul"))):
        start, end = images(seen, frame)
        if start[-1] != end[-1] or start == end or not (sample := seen.once(_on_noise)):
            continue
        theirs = _fit(seen, seen.reference, sample, frame)
        ours = theirs and _fit(seen, seen.port, sample, frame)
        if theirs and ours and not seen.matches(seen.port, _formula(theirs, frame)):
            axis = port_channels(seen)
            shape = image_shape(start[0], start[-1], start[1:-1], axis)
            written = code(seen, replace(theirs, channel_axis=axis), shape) if len(shape) == 4 else None
            wanted = _words(theirs, ours)
            return Diagnosis(
                summary=f"the port resizes by {_words(ours, theirs)}, and the reference by {wanted}",
                fix=written or f"resize by {wanted}",
                fixed_error=seen.error_with(_formula(theirs, frame)),
                node=next(iter(seen.port.of_kind("resize")), None),
            )
    return None


def _on_noise(seen: Evidence) -> Sample | None:
    return seen.ask(noise(seen.inputs[0].shape))


def _formula(op: Resize, frame: Frame) -> Formula:
    return lambda x: frame.back(op.apply((frame.x(x),), {}))


def _fit(seen: Evidence, view: View, sample: Sample, frame: Frame) -> Resize | None:
    if view.output(sample).shape != recorded(seen.reference).shape:
        return None
    x, y = frame.x(sample.inputs[0])[:1, ..., :1], frame.y(view.output(sample))[:1, ..., :1]
    near = (op for op in _settings(y.shape[1:-1]) if relative(y, op.apply((x,), {})) < NEAR)
    return next((op for op in near if seen.matches(view, _formula(op, frame))), None)


def _settings(size: Shape) -> Iterator[Resize]:
    """The plainest first, since many agree at any one size."""
    plain = Resize(size=size, method="nearest", coordinates="half_pixel", channel_axis=-1)
    yield plain
    yield replace(plain, coordinates="asymmetric", rounding="floor")
    for coordinates, rounding in product(get_args(Coordinates), get_args(Rounding)):
        yield replace(plain, coordinates=coordinates, rounding=rounding)
    for antialias, coordinates, outside in product((False, True), get_args(Coordinates), (True, False)):
        op = replace(
            plain, method="linear", coordinates=coordinates, antialias=antialias, exclude_outside=outside
        )
        yield op
        for a, phases in product((-0.5, -0.75), (None, TENSORFLOW_PHASES)):
            yield replace(op, method="cubic", cubic_a=a, phases=phases)


def _words(op: Resize, other: Resize) -> str:
    """The method, and whatever else sets it apart."""
    said = ["the nearest pixel" if op.method == "nearest" else f"{op.method} interpolation"]
    is_same = op.method == other.method
    if op.coordinates != "half_pixel" or (is_same and op.coordinates != other.coordinates):
        said.append(f"at {_PLACES[op.coordinates]}")
    if op.method == "nearest" and op.rounding in _ROUNDED:
        said.append(_ROUNDED[op.rounding])
    if op.antialias or (is_same and other.antialias):
        said.append("with antialiasing" if op.antialias else "without antialiasing")
    if op.method == "cubic":
        said.append(f"with a = {op.cubic_a}{' from a table' if op.phases else ''}")
    if replace(op, exclude_outside=other.exclude_outside) == other:
        said.append(
            "that leaves out what is beyond the edge" if op.exclude_outside else "that repeats the edge"
        )
    return " ".join(said)
