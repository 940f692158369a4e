"""Convolution, pooling and resizing in Keras."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from xcheck.ops import Conv, ConvTranspose, GlobalPool, Pool, Resize
from xcheck.ops.conv import Convolution, opposite_pads, same_crops, valid_crops
from xcheck.ops.resize import in_style_of
from xcheck.ops.windows import Pads, all_axes, same_pads, spatial
from xcheck.spec import images
from xcheck.spec.code import Implied, call, compact, unless
from xcheck.spec.draft import Draft
from xcheck.tape.data import Array, Shape
from xcheck_tensorflow.writer.words import any_with, built, named

_STRETCH = """\
def stretch(x, strides):
    for axis, stride in enumerate(strides, start=1):
        spaced = ops.stack([x] + [ops.zeros_like(x)] * (stride - 1), axis + 1)
        x = ops.reshape(spaced, (*x.shape[:axis], -1, *x.shape[axis + 1 :]))
    return x
"""


def _layer(
    d: Draft,
    op: Convolution,
    name: str,
    stride: Shape,
    padding: Any,
    arrange: Callable[[Array], Array] | None = None,
    **more: Any,
) -> str:
    channels = d.shape[op.channel_axis]
    sizes: dict[str, Any] = {"filters": op.features, "kernel_size": compact(op.kernel)}
    if is_depthwise := name.startswith("Depthwise"):
        sizes = {"kernel_size": compact(op.kernel), "depth_multiplier": unless(op.features // channels, 1)}
    elif not name.endswith("Transpose"):
        sizes["groups"] = unless(op.groups, 1)
    constructor = d.namesake(
        f"layers.{name}",
        leading=1 if is_depthwise else 2,
        **sizes,
        strides=unless(compact(stride), 1),
        padding=unless(padding or "valid", "valid"),
        **more,
        dilation_rate=unless(compact(op.dilation), 1),
        use_bias=unless(op.bias, True),
        data_format=Implied("channels_last"),
        **named(d, "depthwise" if is_depthwise else "kernel"),
    )
    if not d.changes(*sizes, "data_format") and (op.groups == 1 or not name.endswith("Transpose")):
        d.place("kernel", "kernel", arrange)
    if d.argument("use_bias") and not d.changes("depth_multiplier" if is_depthwise else "filters"):
        d.place("bias", "bias")
    return built(d, constructor, any_with(d.rank, channels))


def _is_sound(extent: Shape, stride: Shape) -> bool:
    """With `same`, TensorFlow's 3-D kernels misplace windows that leave gaps."""
    return len(extent) < 3 or all(step <= size for step, size in zip(stride, extent, strict=True))


def _is_same(d: Draft, op: Conv | Pool, pads: Pads, extent: Shape, stride: Shape) -> bool:
    """Whether `same` gives these pads."""
    return _is_sound(extent, stride) and pads == same_pads(spatial(d.shape, op.channel_axis), extent, stride)


def conv(d: Draft, op: Conv) -> str:
    rank, channels = len(op.kernel), d.shape[op.channel_axis]
    subsamples = max(op.stride) > 1 and max(op.dilation) > 1 and not d.literal
    stride = (1,) * rank if subsamples else op.stride
    can_be_depthwise = op.groups == channels and rank <= 2 and len(set(stride)) == 1
    asks_for_it = str(d.kind).startswith("depthwise")
    is_depthwise = asks_for_it if d.literal else can_be_depthwise and (channels > 1 or asks_for_it)

    def inner(x: str) -> str:
        padding = d.states("padding")
        if not d.literal and images.is_padded(op.pads):
            if _is_same(d, op, op.pads, op.extent, stride) and op.pad_mode == "constant":
                padding = "same"
            else:
                d.note("padded first: Keras's layer cannot pad this way")
                x = images.pad_image(d, x, op.channel_axis, op.pads, op.pad_mode)
        if is_depthwise:
            name = f"DepthwiseConv{rank}D"
            layer = _layer(
                d, op, name, stride, padding, lambda kernel: kernel.reshape(*op.kernel, channels, -1)
            )
        else:
            layer = _layer(d, op, f"Conv{rank}D", stride, padding)
        if not subsamples:
            return call(layer, x)
        d.note("strided afterwards: Keras's layer cannot both stride and dilate")
        return f"{layer}({x})[:, {', '.join(f'::{step}' for step in op.stride)}]"

    return d.in_own_layout(op.channel_axis, inner)


def conv_transpose(d: Draft, op: ConvTranspose) -> str:
    if not d.literal and (op.groups > 1 or max(op.dilation) > 1):
        return d.in_own_layout(op.channel_axis, lambda x: _stretched(d, op, x))
    crops: Pads = ((0, 0),) * len(op.pads)
    named_crops = {same_crops(op.extent, op.stride): "same"} if _is_sound(op.extent, op.stride) else {}
    named_crops[valid_crops(op.extent, op.stride)] = "valid"
    padding, extension = d.states("padding"), d.states("output_padding")
    if not d.literal and not (padding := named_crops.get(op.pads)):
        d.note("cropped afterwards: Keras's layer has only `same` and `valid`")
        crops, extension = images.crops_and_extension(op)
    layer = _layer(
        d,
        op,
        f"Conv{len(op.kernel)}DTranspose",
        op.stride,
        padding,
        lambda kernel: kernel.swapaxes(-1, -2),
        output_padding=unless(compact(extension), None),
    )
    return d.in_own_layout(op.channel_axis, lambda x: d.writer.crop(call(layer, x), all_axes(crops, -1)))


def _stretched(d: Draft, op: ConvTranspose, x: str) -> str:
    d.note(
        "a convolution of the stretched input: Keras's transposed one has no groups, nor dilation on a CPU"
    )
    d.helpers.append(_STRETCH)
    # Stretching leaves stride - 1 zeros at the end.
    pads = [
        (a, b - step + 1) for (a, b), step in zip(opposite_pads(op.pads, op.extent), op.stride, strict=True)
    ]
    x = call("stretch", x, op.stride)
    x = images.pad_image(d, x, op.channel_axis, tuple((max(a, 0), max(b, 0)) for a, b in pads), "constant")
    x = d.writer.crop(x, all_axes(tuple((max(-a, 0), max(-b, 0)) for a, b in pads), -1))
    return call(_layer(d, op, f"Conv{len(op.kernel)}D", (1,), None, images.flipped), x)


def pool(d: Draft, op: Pool) -> str:
    pads, kernel = op.reach(d.shape), compact(op.kernel)
    is_same = _is_same(d, op, pads, op.kernel, op.stride) and op.pad_value is None
    padding = d.states("padding") if d.literal else "same" if is_same and images.is_padded(pads) else None
    constructor = d.namesake(
        f"layers.{'Max' if op.reduction == 'max' else 'Average'}Pooling{len(op.kernel)}D",
        leading=1,
        pool_size=kernel,
        strides=d.given("stride", compact(op.stride), kernel),
        padding=unless(padding or "valid", "valid"),
        **named(d),
    )
    layer = built(d, constructor)
    if d.literal or is_same or not images.is_padded(pads):
        return d.in_own_layout(op.channel_axis, lambda x: call(layer, x))
    return d.in_own_layout(op.channel_axis, lambda x: images.padded_pool(d, op, x, lambda x: call(layer, x)))


def global_pool(d: Draft, op: GlobalPool) -> str:
    name = f"layers.Global{'Max' if op.reduction == 'max' else 'Average'}Pooling{d.rank - 2}D"
    layout = "channels_first" if op.channel_axis == 1 and not d.brief else Implied()
    return call(
        built(d, d.namesake(name, data_format=layout, keepdims=unless(op.keepdims, False), **named(d))), d.x
    )


def resize(d: Draft, op: Resize) -> str:
    plain, method = images.plain_resize(op), op.method if op.method == "nearest" else f"bi{op.method}"
    stock, old = "ops.image.resize", "tf.compat.v1.image.resize"
    forms: list[tuple[Resize, tuple[str, dict[str, Any]]]]
    if op.method == "nearest":
        floored = replace(plain, coordinates="asymmetric", rounding="floor")
        forms = [(plain, (stock, {"interpolation": method})), (floored, (f"{old}_nearest_neighbor", {}))]
    else:
        forms = [
            (in_style_of("tensorflow", plain), (stock, {"interpolation": method})),
            (replace(plain, antialias=True), (stock, {"interpolation": method, "antialias": True})),
        ]
    if op.method == "linear":
        forms.append(
            (replace(plain, coordinates="align_corners"), (f"{old}_bilinear", {"align_corners": True}))
        )
        forms.append((replace(plain, coordinates="asymmetric"), (f"{old}_bilinear", {})))
    copied = {"interpolation": d.given("method", method), "antialias": d.given("antialias", op.antialias)}
    if (found := (stock, copied) if d.literal else images.first_match(d, op, forms)) is None:
        return images.gathered_resize(d, op)
    function, options = found
    if function != stock:
        d.note("TensorFlow 1's resize: Keras's always takes pixel centres")
    return d.in_own_layout(
        op.channel_axis, lambda x: d.namesake(function, x, leading=1, size=op.size, **options)
    )
