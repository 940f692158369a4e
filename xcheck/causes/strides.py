"""The same window in other steps."""

from xcheck.causes.evidence import Evidence
from xcheck.causes.fits.common import code, port_channels
from xcheck.causes.fits.windows import fit_strides, images
from xcheck.causes.registry import Diagnosis, cause
from xcheck.ops.windows import image_shape
from xcheck.spec.code import compact


@cause("stride")
def other_stride(seen: Evidence) -> Diagnosis | None:
    """A pool or convolution moves its window in steps of another size.

    A pool's stride defaults to its window in PyTorch and Keras, and to 1 in Flax and ONNX. The result has
    another shape, so the port often raises some layers later.

    State the stride: `stride` in PyTorch, and `strides` in Flax, Keras and ONNX.
    """
    if (found := fit_strides(seen)) is None:
        return None
    frame, theirs, border, ours = found
    (batch, *space, channels), axis = images(seen, frame)[0], port_channels(seen)
    op, *more = theirs.ops(border, axis)
    written = None if more else code(seen, op, image_shape(batch, channels, tuple(space), axis))
    wanted = compact(theirs.stride)
    return Diagnosis(
        summary=f"the port's stride is {compact(ours.stride)}, and the reference's is {wanted}",
        fix=written or f"set the stride to {wanted}",
        fixed_error=seen.error_with(frame.formula(theirs, border)),
        node=next(iter(seen.port.of_kind("conv", "pool")), None),
    )
