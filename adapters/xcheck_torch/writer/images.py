"""Convolution, pooling and resizing in PyTorch."""

from dataclasses import replace
from typing import Any

from xcheck.ops import Conv, ConvTranspose, GlobalPool, Pool, Resize
from xcheck.ops.conv import Convolution
from xcheck.ops.resize import in_style_of
from xcheck.ops.windows import Pads, all_axes, spatial, spatial_axes
from xcheck.spec import images
from xcheck.spec.code import Implied, call, compact, unless
from xcheck.spec.draft import Draft
from xcheck_torch.writer.words import PAD_MODES


def _symmetric(pads: Pads) -> Any:
    """The `padding` argument, or None if there is none for these pads."""
    is_even = all(before == after for before, after in pads)
    return unless(compact(tuple(before for before, _ in pads)), 0) if is_even else None


def _copied(d: Draft) -> Any:
    return Implied(0) if d.states("padding") in (None, "valid") else d.states("padding")


def _layer(d: Draft, op: Convolution, name: str, padding: Any, **more: Any) -> str:
    constructor = d.namesake(
        f"nn.{name}{len(op.kernel)}d",
        leading=3,
        in_channels=d.shape[op.channel_axis],
        out_channels=op.features,
        kernel_size=compact(op.kernel),
        stride=unless(compact(op.stride), 1),
        padding=padding,
        dilation=unless(compact(op.dilation), 1),
        groups=unless(op.groups, 1),
        bias=unless(op.bias, True),
        **more,
    )
    if not d.changes("in_channels", "out_channels", "kernel_size", "groups"):
        d.place("weight", "kernel", images.channels_first_kernel(op))
    if d.argument("bias") and not d.changes("out_channels"):
        d.place("bias", "bias")
    return d.hold(constructor)


def conv(d: Draft, op: Conv) -> str:
    padding = _copied(d) if d.literal else None if op.pad_mode == "symmetric" else _symmetric(op.pads)

    def inner(x: str) -> str:
        if padding is not None:
            mode = Implied() if op.pad_mode == "constant" else PAD_MODES.get(op.pad_mode, op.pad_mode)
            return call(_layer(d, op, "Conv", padding, padding_mode=mode), x)
        d.note("padded first: PyTorch's layer cannot pad this way")
        return call(
            _layer(d, op, "Conv", Implied(0)), images.pad_image(d, x, op.channel_axis, op.pads, op.pad_mode)
        )

    return d.in_own_layout(op.channel_axis, inner)


def conv_transpose(d: Draft, op: ConvTranspose) -> str:
    crops: Pads = ((0, 0),) * len(op.pads)
    if d.literal:
        padding, extension = _copied(d), d.states("output_padding") or 0
    elif all(a >= 0 and 0 <= a - b < step for (a, b), step in zip(op.pads, op.stride, strict=True)):
        padding, extension = _symmetric(tuple((a, a) for a, _ in op.pads)), tuple(a - b for a, b in op.pads)
    else:
        d.note("cropped afterwards: PyTorch's layer cannot crop more at the end")
        padding, (crops, extension) = Implied(0), images.crops_and_extension(op)
    layer = _layer(d, op, "ConvTranspose", padding, output_padding=unless(compact(extension), 0))
    return d.in_own_layout(op.channel_axis, lambda x: d.writer.crop(call(layer, x), all_axes(crops, 1)))


def pool(d: Draft, op: Pool) -> str:
    function = f"F.{'max' if op.reduction == 'max' else 'avg'}_pool{len(op.kernel)}d"
    kernel = compact(op.kernel)
    window = {"leading": 1, "kernel_size": kernel, "stride": d.given("stride", compact(op.stride), kernel)}
    padding = _copied(d) if d.literal else _symmetric(op.pads)
    axes = zip(op.pads, op.kernel, spatial(d.shape, op.channel_axis), strict=True)
    fits = all(2 * before <= k and (k <= n or function != "F.avg_pool3d") for (before, _), k, n in axes)
    has_border = op.pad_value is None or (op.pad_value == 0 and op.reduction == "mean")
    if not d.literal and (padding is None or not fits or not has_border):
        return d.in_own_layout(
            op.channel_axis,
            lambda x: images.padded_pool(d, op, x, lambda x: d.namesake(function, x, **window)),
        )
    options = {"padding": padding, "ceil_mode": unless(op.ceil_mode, False)}
    if op.reduction == "mean" and (d.literal or images.is_padded(op.pads)):
        options["count_include_pad"] = d.given("count_include_pad", op.pad_value is not None, True)
    return d.in_own_layout(op.channel_axis, lambda x: d.namesake(function, x, **window, **options))


def global_pool(d: Draft, op: GlobalPool) -> str:
    axes = spatial_axes(d.rank, 1 if d.brief else op.channel_axis)
    function = "torch.amax" if op.reduction == "max" else "torch.mean"
    return d.namesake(function, d.x, dim=axes, keepdim=unless(op.keepdims, False))


def resize(d: Draft, op: Resize) -> str:
    plain = images.plain_resize(op)
    forms: list[tuple[Resize, dict[str, Any]]]
    if op.method == "nearest":
        floored = replace(plain, coordinates="asymmetric", rounding="floor")
        forms = [(floored, {"mode": "nearest"}), (plain, {"mode": "nearest-exact"})]
    else:
        mode = f"bi{op.method}"
        forms = [
            (in_style_of("torch", plain), {"mode": mode}),
            (in_style_of("torch", replace(plain, antialias=True)), {"mode": mode, "antialias": True}),
            (
                in_style_of("torch", replace(plain, coordinates="align_corners")),
                {"mode": mode, "align_corners": True},
            ),
        ]
    if d.literal:
        keywords = {"mode": "method", "align_corners": "align_corners", "antialias": "antialias"}
        options = {keyword: d.states(setting) for keyword, setting in keywords.items() if d.states(setting)}
    elif not (options := images.first_match(d, op, forms) or {}):
        return images.gathered_resize(d, op)
    return d.in_own_layout(op.channel_axis, lambda x: d.namesake("F.interpolate", x, size=op.size, **options))
