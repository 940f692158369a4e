"""Convolution, pooling and resizing in JAX and Flax."""

from dataclasses import replace
from typing import Any

from xcheck.ops import Conv, ConvTranspose, GlobalPool, Pool, Resize
from xcheck.ops.conv import Convolution, opposite_pads, same_crops, valid_crops
from xcheck.ops.windows import Pads, same_pads, spatial, spatial_axes, stated_pads
from xcheck.spec import images
from xcheck.spec.code import Implied, call, compact, unless
from xcheck.spec.draft import Draft
from xcheck_jax.writer.words import cheaply

_ALIGNED = """\
def resize_aligned(x, shape, method):
    scale = (jnp.array(shape[1:3]) - 1) / (jnp.array(x.shape[1:3]) - 1)
    return jax.image.scale_and_translate(x, shape, (1, 2), scale, (1 - scale) / 2, method, antialias=False)
"""


def _copied(d: Draft) -> Any:
    padding = d.states("padding")
    if padding is None:
        return Implied()
    return padding.upper() if isinstance(padding, str) else stated_pads(padding, d.rank - 2)


def _named(pads: Pads, same: Pads) -> Any:
    return "VALID" if not images.is_padded(pads) else "SAME" if pads == same else pads


def _layer(d: Draft, op: Convolution, name: str, **options: Any) -> str:
    sizes = {"in_features": d.shape[op.channel_axis], "out_features": op.features, "kernel_size": op.kernel}
    constructor = d.namesake(
        name,
        leading=3,
        **sizes,
        **options,
        kernel_dilation=unless(op.dilation, (1,) * len(op.kernel)),
        use_bias=unless(op.bias, True),
        **cheaply(d, "kernel_init"),
    )
    regrouped = d.changes("feature_group_count") if name == "nnx.Conv" else op.groups > 1
    if not d.changes(*sizes) and not regrouped:
        if d.native.get("transpose_kernel"):
            d.place("kernel", "kernel", lambda kernel: kernel.swapaxes(-1, -2))
        else:
            d.place("kernel", "kernel", images.flipped if isinstance(op, ConvTranspose) else None)
    if d.argument("use_bias") and not d.changes("out_features"):
        d.place("bias", "bias")
    return d.hold(constructor)


def conv(d: Draft, op: Conv) -> str:
    def inner(x: str) -> str:
        padding = _named(op.pads, same_pads(spatial(d.shape, op.channel_axis), op.extent, op.stride))
        if d.literal:
            padding = _copied(d)
        elif op.pad_mode != "constant" and images.is_padded(op.pads):
            d.note("padded first: Flax's layer cannot pad this way")
            padding, x = "VALID", images.pad_image(d, x, op.channel_axis, op.pads, op.pad_mode)
        strides, groups = unless(compact(op.stride), 1), unless(op.groups, 1)
        return call(
            _layer(d, op, "nnx.Conv", strides=strides, padding=padding, feature_group_count=groups), x
        )

    return d.in_own_layout(op.channel_axis, inner)


def conv_transpose(d: Draft, op: ConvTranspose) -> str:
    pads = opposite_pads(op.pads, op.extent)
    if op.groups > 1 and not d.literal:
        d.note("a convolution of the stretched input: Flax's transposed one has no groups")
        layer = _layer(
            d, op, "nnx.Conv", padding=pads, input_dilation=op.stride, feature_group_count=op.groups
        )
    else:
        named = {same_crops(op.extent, op.stride): "SAME", valid_crops(op.extent, op.stride): "VALID"}
        padding = _copied(d) if d.literal else named.get(op.pads, pads)
        layer = _layer(d, op, "nnx.ConvTranspose", strides=op.stride, padding=padding)
    return d.in_own_layout(op.channel_axis, lambda x: call(layer, x))


def pool(d: Draft, op: Pool) -> str:
    function = "nnx.max_pool" if op.reduction == "max" else "nnx.avg_pool"
    window: dict[str, Any] = {
        "leading": 1,
        "window_shape": op.kernel,
        "strides": d.given("stride", op.stride),
    }
    counts_all = op.reduction == "mean" and op.pad_value == 0 and not images.is_padded(op.overhang(d.shape))
    if not (d.literal or op.pad_value is None or counts_all):
        return d.in_own_layout(
            op.channel_axis,
            lambda x: images.padded_pool(d, op, x, lambda x: d.namesake(function, x, **window)),
        )
    pads = op.reach(d.shape)
    padding = _named(pads, same_pads(spatial(d.shape, op.channel_axis), op.kernel, op.stride))
    options = {"padding": _copied(d) if d.literal else unless(padding, "VALID")}
    if op.reduction == "mean" and (d.literal or images.is_padded(pads)):
        options["count_include_pad"] = d.given("count_include_pad", op.pad_value is not None, True)
    return d.in_own_layout(op.channel_axis, lambda x: d.namesake(function, x, **window, **options))


def global_pool(d: Draft, op: GlobalPool) -> str:
    axes = spatial_axes(d.rank, -1 if d.brief else op.channel_axis)
    return d.namesake(f"jnp.{op.reduction}", d.x, axis=axes, keepdims=unless(op.keepdims, False))


def resize(d: Draft, op: Resize) -> str:
    plain, method = images.plain_resize(op), op.method if op.method == "nearest" else f"bi{op.method}"
    forms: list[tuple[Resize, dict[str, Any]]] = [
        (plain, {"antialias": unless(op.method == "nearest", True)})
    ]
    if op.method != "nearest":
        forms.append((replace(plain, antialias=True), {"antialias": True}))
        if min(*op.size, *spatial(d.shape, op.channel_axis)) > 1:
            forms.append((replace(plain, coordinates="align_corners"), {}))
    options = (
        {"antialias": d.given("antialias", op.antialias)} if d.literal else images.first_match(d, op, forms)
    )
    if options is None:
        return images.gathered_resize(d, op)
    if not options:
        d.helpers.append(_ALIGNED)
        d.note("JAX's resize cannot align corners")
    function = "jax.image.resize" if options else "resize_aligned"
    shape = (d.shape[0], *op.size, d.shape[op.channel_axis])
    return d.in_own_layout(
        op.channel_axis, lambda x: d.namesake(function, x, leading=1, shape=shape, method=method, **options)
    )
