"""Convolution, pooling and resizing in ONNX."""

from dataclasses import replace
from typing import Any

from xcheck.ops import Conv, ConvTranspose, GlobalPool, Pool, Resize
from xcheck.ops.checks import sizes
from xcheck.ops.conv import Convolution
from xcheck.ops.windows import Pads, stated_pads
from xcheck.spec import images
from xcheck.spec.code import Implied, call, unless
from xcheck.spec.draft import Draft
from xcheck.tape.data import Shape
from xcheck_onnx.writer.words import flat, present, weight

_ROUNDINGS = {"half_down": "round_prefer_floor", "half_up": "round_prefer_ceil"}


def _listed(values: Shape, default: int) -> Any:
    return unless(list(values), [default] * len(values))


def _padding(d: Draft, pads: Pads) -> dict[str, Any]:
    if d.literal:
        stated = d.states("padding") if {"pads", "auto_pad"}.isdisjoint(d.native) else None
        if stated == "same":
            return {"auto_pad": "SAME_UPPER"}
        pads = stated_pads(0 if stated in (None, "valid") else stated, len(pads))
    return {"pads": _listed(tuple(flat(pads)), 0)}


def _node(d: Draft, op: Convolution, x: str, pads: Pads, **more: Any) -> str:
    operands = present(x, weight(d, "kernel", images.channels_first_kernel(op)), weight(d, "bias"))
    return d.namesake(
        f"g.{type(op).__name__}",
        *operands,
        strides=_listed(op.stride, 1),
        **_padding(d, pads),
        **more,
        dilations=_listed(op.dilation, 1),
        group=unless(op.groups, 1),
    )


def conv(d: Draft, op: Conv) -> str:
    def inner(x: str) -> str:
        if d.literal or op.pad_mode == "constant" or not images.is_padded(op.pads):
            return _node(d, op, x, op.pads)
        d.note("padded first: ONNX's Conv pads only with zeros")
        return _node(d, op, images.pad_image(d, x, op.channel_axis, op.pads, op.pad_mode), ())

    return d.in_own_layout(op.channel_axis, inner)


def conv_transpose(d: Draft, op: ConvTranspose) -> str:
    if d.literal:
        crops, extension = (
            op.pads,
            sizes("output_padding", d.states("output_padding") or 0, len(op.pads), least=0),
        )
    else:
        crops, extension = images.crops_and_extension(op)
    return d.in_own_layout(
        op.channel_axis, lambda x: _node(d, op, x, crops, output_padding=_listed(extension, 0))
    )


def pool(d: Draft, op: Pool) -> str:
    function = "g.MaxPool" if op.reduction == "max" else "g.AveragePool"
    window: dict[str, Any] = {"kernel_shape": list(op.kernel), "strides": d.given("stride", list(op.stride))}
    if op.pad_value is not None and (op.reduction == "max" or op.pad_value != 0):
        return d.in_own_layout(
            op.channel_axis, lambda x: images.padded_pool(d, op, x, lambda x: call(function, x, **window))
        )
    options = _padding(d, op.pads) | {"ceil_mode": unless(int(op.ceil_mode), 0)}
    if op.reduction == "mean" and (d.literal or images.is_padded(op.pads)):
        options["count_include_pad"] = d.given("count_include_pad", int(op.pad_value is not None), 0)
    return d.in_own_layout(op.channel_axis, lambda x: d.namesake(function, x, **window, **options))


def global_pool(d: Draft, op: GlobalPool) -> str:
    function = "g.GlobalMaxPool" if op.reduction == "max" else "g.GlobalAveragePool"
    if op.keepdims:
        return d.in_own_layout(op.channel_axis, lambda x: d.namesake(function, x))
    x = d.x if d.brief else d.writer.transpose(d.x, d.own_order(op.channel_axis))
    return call("g.Flatten", d.namesake(function, x))


def resize(d: Draft, op: Resize) -> str:
    if d.literal:
        options = {
            "mode": d.given("method", op.method),
            "antialias": d.given("antialias", int(op.antialias), 0),
        }
        options["coordinate_transformation_mode"] = (
            "align_corners" if d.states("align_corners") else Implied()
        )
    else:
        forms = [replace(op, phases=None)]
        if op.method == "nearest":
            forms.append(images.plain_resize(op))
        if (form := images.first_match(d, op, [(form, form) for form in forms])) is None:
            return images.gathered_resize(d, op)
        options = _resize_attributes(form)
    shape = [d.shape[0], d.shape[op.channel_axis], *op.size]
    if op.method != "cubic" or op.channel_axis == 1 or d.brief:
        return d.in_own_layout(
            op.channel_axis, lambda x: d.namesake("g.Resize", x, None, None, shape, **options)
        )
    d.note("Einsum: ONNX Runtime would move a Transpose past the cubic Resize, and then refuse it")
    resized = d.namesake(
        "g.Resize", call("g.Einsum", d.x, equation="nhwc->nchw"), None, None, shape, **options
    )
    return call("g.Einsum", resized, equation="nchw->nhwc")


def _resize_attributes(op: Resize) -> dict[str, Any]:
    options = {"mode": op.method, "coordinate_transformation_mode": unless(op.coordinates, "half_pixel")}
    if op.method == "nearest":
        return options | {"nearest_mode": _ROUNDINGS.get(op.rounding, op.rounding)}
    if op.method == "cubic":
        options["cubic_coeff_a"] = op.cubic_a
    if op.method == "cubic" or op.antialias:
        options["exclude_outside"] = unless(int(op.exclude_outside), 0)
    return options | {"antialias": unless(int(op.antialias), 0)}
