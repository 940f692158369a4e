"""The ops for which ONNX Runtime has no float64 kernel, and `onnx.reference` is slow, partial or float32.

Each takes the node's arguments, the spatial shape of its recorded output, and its inputs.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from xcheck.tape.data import Array, Shape

_Args = Mapping[str, Any]


def _geometry(args: _Args, kernel: Shape) -> tuple[Shape, Shape, Shape]:
    """Strides, dilations, and the extent of the dilated kernel."""
    ones = (1,) * len(kernel)
    strides, dilations = args.get("strides", ones), args.get("dilations", ones)
    return strides, dilations, tuple(d * (k - 1) + 1 for k, d in zip(kernel, dilations, strict=True))


def _padding(args: _Args, totals: Array) -> tuple[Array, Array]:
    """Before and after; `totals` is what automatic padding shares out."""
    if args.get("auto_pad", "").startswith("SAME") or "output_shape" in args:
        before = totals // 2 if args["auto_pad"] == "SAME_UPPER" else totals - totals // 2
        return before, totals - before
    pads = np.array(args.get("pads", (0, 0) * len(totals)))
    return pads[: len(totals)], pads[len(totals) :]


def _spatial(x: Array, *parts: slice) -> Array:
    return x[(slice(None), slice(None), *parts)]


def _windows(args: _Args, size: Shape, x: Array, kernel: Shape, fill: float = 0) -> Array:
    """Axes: batch, channel, output positions, kernel positions. What overhangs the padding is zero."""
    strides, dilations, extent = _geometry(args, kernel)
    needed = np.maximum((np.array(size) - 1) * strides + extent - x.shape[2:], 0)
    before, after = _padding(args, needed)
    x = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)], constant_values=fill)
    if (overhang := np.maximum(needed - before - after, 0)).any():
        x = np.pad(x, [(0, 0), (0, 0), *((0, n) for n in overhang)])
    windows = sliding_window_view(x, extent, tuple(range(2, x.ndim)))
    positions = (slice(0, n * stride, stride) for n, stride in zip(size, strides, strict=True))
    return _spatial(windows, *positions, *(slice(None, None, d) for d in dilations))


def _biased(y: Array, bias: Array | None) -> list[Array]:
    return [y if bias is None else y + bias.reshape(-1, *(1,) * (y.ndim - 2))]


def conv(args: _Args, size: Shape, x: Array, w: Array, bias: Array | None = None) -> list[Array]:
    groups, rank = args["group"], len(size)
    windows = np.moveaxis(_windows(args, size, x, w.shape[2:]), range(2, 2 + rank), range(-rank, 0))
    kernels = w.reshape(groups, len(w) // groups, -1)
    # One image at a time, since the columns are many times its size.
    y = np.stack([kernels @ image.reshape(groups, -1, math.prod(size)) for image in windows])
    return _biased(y.reshape(len(x), len(w), *size), bias)


def conv_transpose(args: _Args, size: Shape, x: Array, w: Array, bias: Array | None = None) -> list[Array]:
    groups, kernel, given = args["group"], w.shape[2:], np.array(x.shape[2:])
    strides, dilations, extent = _geometry(args, kernel)
    whole = (given - 1) * strides + extent + args.get("output_padding", 0)
    before, _ = _padding(args, np.maximum(whole - size, 0))
    y = np.zeros((len(x), groups * w.shape[1], *np.maximum(whole, before + size)))
    data = x.reshape(len(x), groups, len(w) // groups, -1)
    for tap in np.ndindex(kernel):
        spread = w[(..., *tap)].reshape(groups, -1, w.shape[1]).mT @ data
        starts = np.multiply(tap, dilations)
        reached = _spatial(y, *map(slice, starts, starts + (given - 1) * strides + 1, strides))
        reached += spread.reshape(reached.shape)
    return _biased(_spatial(y, *map(slice, before, before + size)), bias)


def average_pool(args: _Args, size: Shape, x: Array) -> list[Array]:
    kernel = args["kernel_shape"]
    taps = tuple(range(-len(kernel), 0))
    counts = _windows(args, size, np.ones_like(x[:1, :1]), kernel, args.get("count_include_pad", 0)).sum(taps)
    return [_windows(args, size, x, kernel).sum(taps) / counts]


def layer_norm(args: _Args, size: Shape, x: Array, scale: Array, bias: Array | None = None) -> list[Array]:
    axes = tuple(range(args["axis"] % x.ndim, x.ndim))
    mean = x.mean(axes, keepdims=True)
    inverse = (x.var(axes, keepdims=True) + args["epsilon"]) ** -0.5
    return [(x - mean) * inverse * scale + (0 if bias is None else bias), mean, inverse]


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def gelu(args: _Args, size: Shape, x: Array, bias: Array | float = 0.0) -> list[Array]:
    x = x + bias
    if args.get("approximate") == "tanh":
        return [x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2]
    return [x * (1 + _erf(x / math.sqrt(2))) / 2]


def _sigmoid(x: Array) -> Array:
    result: Array = np.exp(-np.logaddexp(0, -x))
    return result


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
}
_USUAL = {1: ("tanh",), 3: ("sigmoid", "tanh"), 4: ("sigmoid", "tanh", "tanh")}


def recurrent(args: _Args, size: Shape, x: Array, w: Array, r: Array, *optional: Array | None) -> list[Array]:
    """RNN, GRU and LSTM, told apart by their number of gates."""
    bias, lengths, first_h, first_c, peepholes = (*optional, *(None,) * 5)[:5]
    (steps, batch, _), (directions, width, hidden) = x.shape, r.shape
    usual, clip = _USUAL[width // hidden], args.get("clip", np.inf)
    names = [name.lower() for name in args.get("activations", usual * directions)]
    if args.get("layout") or args.get("input_forget") or not _ACTIVATIONS.keys() >= set(names):
        raise NotImplementedError
    ys = np.zeros((steps, directions, batch, hidden))
    hs, cs = (np.zeros(ys.shape[1:]) if first is None else first.copy() for first in (first_h, first_c))
    for d in range(directions):
        f, *others = (_ACTIVATIONS[name] for name in names[d * len(usual) : (d + 1) * len(usual)])
        bias_x, bias_h = np.split(np.zeros(2 * width) if bias is None else bias[d], 2)
        peep_i, peep_o, peep_f = (0, 0, 0) if peepholes is None else np.split(peepholes[d], 3)
        from_x = x @ w[d].T + bias_x
        for t in range(steps)[:: -1 if d or args["direction"] == "reverse" else 1]:
            h, c = hs[d], cs[d]
            from_h = h @ r[d].T + bias_h
            gates = np.split(from_x[t] + from_h, width // hidden, axis=-1)
            if len(gates) == 1:
                h = f(gates[0].clip(-clip, clip))
            elif len(gates) == 3:
                update, reset = (f(gate.clip(-clip, clip)) for gate in gates[:2])
                last = slice(2 * hidden, None)
                is_late = args.get("linear_before_reset")
                mixed = reset * from_h[:, last] if is_late else (reset * h) @ r[d, last].T + bias_h[last]
                h = update * h + (1 - update) * others[0]((from_x[t, :, last] + mixed).clip(-clip, clip))
            else:
                keep, add = (
                    f(gate.clip(-clip, clip)) for gate in (gates[2] + peep_f * c, gates[0] + peep_i * c)
                )
                c = keep * c + add * others[0](gates[3].clip(-clip, clip))
                h = f((gates[1] + peep_o * c).clip(-clip, clip)) * others[1](c)
            live = slice(None) if lengths is None else t < lengths
            ys[t, d, live], hs[d, live], cs[d, live] = h[live], h[live], c[live]
    return [ys, hs, cs]


FORMULAS: dict[str, Callable[..., list[Array]]] = {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "AveragePool": average_pool,
    "LayerNormalization": layer_norm,
    "Erf": lambda args, size, x: [_erf(x)],
    "Gelu": gelu,
    "BiasGelu": gelu,
    "FastGelu": lambda args, *rest: gelu({"approximate": "tanh"}, *rest),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), recurrent),
}
