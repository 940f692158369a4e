"""The same window with another border."""

from xcheck.causes.evidence import Evidence
from xcheck.causes.fits.common import code, number, port_channels
from xcheck.causes.fits.sliding import Border
from xcheck.causes.fits.windows import Windows, fit_windows
from xcheck.causes.registry import Diagnosis, also, cause
from xcheck.ops.windows import Pads, image_shape

_MODES = {
    "reflect": "a reflection",
    "symmetric": "a reflection that repeats the edge",
    "edge": "copies of the edge",
    "wrap": "the opposite edge",
}


@cause("padding")
def other_border(seen: Evidence) -> Diagnosis | None:
    """A convolution or pool pads by another amount, on another side or with other values.

    `same` in Keras, TensorFlow and Flax puts an odd element at the end, and depends on the input's size;
    PyTorch's `padding` is even. So with stride 2 on an even size, `padding=k // 2` gives the right shape,
    shifted by one: an error above 1. A transposed convolution's `same` crops other ends than `padding=1,
    output_padding=1`. A max pool pads with minus infinity, where `ZeroPadding2D` and `F.pad` put zeros.
    `ceil_mode` is extra padding at the end.

    Pad explicitly, then use no padding in the layer: `F.pad` in PyTorch (last axis first), `ZeroPadding2D` or
    `ops.pad` in Keras. Flax and ONNX take the amounts before and after. Crop after a transposed convolution.
    """
    found = seen.once(fit_windows)
    if found is None:
        return None
    theirs, ours = (found.sliding.reach(border, found.space) for border in found.borders)
    is_filled_apart = not _is_divisor(found) and _fills_differ(seen, found)
    if theirs == ours and not is_filled_apart:
        return None
    verb, what = ("crop", " the full result") if found.sliding.is_transposed else ("pad", "")
    if found.sliding.is_bare and max(map(max, (*theirs, *ours))) <= 0:
        verb, (theirs, ours) = "crop", (tuple((-a, -b) for a, b in pads) for pads in (theirs, ours))
    said = [
        " ".join([*([_amounts(pads)] * (theirs != ours)), *([f"with {_fill(border)}"] * is_filled_apart)])
        for pads, border in zip((theirs, ours), found.borders, strict=True)
    ]
    words = f"{verb}{what} {_amounts(theirs)}{f' with {_fill(found.borders[0])}' * (verb == 'pad')}"
    nodes = seen.port.of_kind("pad") or seen.port.of_kind("conv", "pool")
    return Diagnosis(
        summary=f"the port {verb}s{what} {said[1]}, and the reference {said[0]}",
        fix=_code(seen, found) or words,
        fixed_error=found.fixed_error(seen),
        node=nodes[0] if nodes else None,
    )


@also("padding", "structure")
def other_bare_border(seen: Evidence) -> Diagnosis | None:
    """Zeros at the other end would also pass for the right values in another order."""
    return None if any(view.of_kind("conv", "pool") for view in seen.sides) else other_border(seen)


@cause("pool-divisor")
def other_divisor(seen: Evidence) -> Diagnosis | None:
    """One side's average pool counts the padding in its divisor, and the other's does not.

    PyTorch and Flax count it by default; Keras, TensorFlow and ONNX do not. Zeros that were padded on before
    the pool always count, and the overhang of `ceil_mode` never does. Only the borders differ, by about 0.3
    of the whole on an 8 x 8 image.

    Set `count_include_pad` in PyTorch, Flax and ONNX. For Keras to count it, pad with zeros and pool `valid`.
    """
    found = seen.once(fit_windows)
    if found is None or not _is_divisor(found) or not _fills_differ(seen, found):
        return None
    theirs, ours = map(_counted, found.borders)
    return Diagnosis(
        summary=f"the port's average counts {ours}, and the reference's counts {theirs}",
        fix=_code(seen, found) or f"count {theirs} in the divisor",
        fixed_error=found.fixed_error(seen),
        node=seen.port.of_kind("pool")[0],
    )


def _is_divisor(found: Windows) -> bool:
    return found.sliding.reduction == "mean" and all(
        b.mode == "constant" and not b.value for b in found.borders
    )


def _fills_differ(seen: Evidence, found: Windows) -> bool:
    """Only where both sides have a border that shows."""
    theirs, ours = ((border.mode, border.value, border.ceil_mode) for border in found.borders)
    return theirs != ours and all(found.matters(seen, view) for view in seen.sides)


def _amounts(pads: Pads) -> str:
    if not any(map(any, pads)):
        return "by nothing"
    if len(set(pads)) > 1:
        return f"by {' and '.join(map(str, pads))} (before, after)"
    before, after = pads[0]
    return f"by {before} at each end" if before == after else f"by {before} before and {after} after"


def _fill(border: Border) -> str:
    if border.value is None:
        return "values that the pool ignores"
    return _MODES.get(border.mode) or (number(border.value) if border.value else "zeros")


def _counted(border: Border) -> str:
    if border.value is None:
        return "only the input's elements"
    return "the padding but not the overhang" if border.ceil_mode else "the padding too"


def _code(seen: Evidence, found: Windows) -> str | None:
    frame, axis = found.frames[0], port_channels(seen)
    ops = found.sliding.ops(found.borders[0], axis)
    if len(ops) > 1 or (found.sliding.is_bare and min(map(min, found.borders[0].pads)) < 0):
        return None
    return code(seen, ops[0], image_shape(frame.shape[0], frame.shape[frame.channels], found.space, axis))
