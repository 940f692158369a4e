"""Recurrent layers that follow other conventions."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from weakref import WeakKeyDictionary

import numpy as np

from xcheck.causes.evidence import Evidence
from xcheck.causes.recurrence.cells import RECORDED, Convention, fitting
from xcheck.causes.recurrence.layers import Layer, layers_of
from xcheck.causes.registry import Diagnosis, also, cause
from xcheck.causes.surgery import is_close
from xcheck.engine.graph import Graph
from xcheck.engine.measure import relative
from xcheck.tape.data import Array

_BACKWARD = (
    "the port's recurrent layer reads the sequence in the other direction than the reference's",
    "reverse its input along time",
)
_RESET_FIXES = {
    ("torch", False): "nn.GRU cannot do this: write the cell out, with ",
    ("tensorflow", False): "GRU(..., reset_after=False), or ",
    ("tensorflow", True): "GRU(..., reset_after=True), or ",
    ("onnx", False): "linear_before_reset=0, which computes ",
    ("onnx", True): "linear_before_reset=1, which computes ",
}


@dataclass(frozen=True)
class _Fit:
    """The reference's and the port's layer, fitted with one set of weights."""

    conventions: tuple[Convention, Convention]
    inputs: tuple[Array, Array]
    layer: Layer
    """The port's."""
    error: float


_fits: WeakKeyDictionary[Layer, list[_Fit]] = WeakKeyDictionary()


def _fitted(seen: Evidence) -> list[_Fit]:
    """For the port's layers that the region runs."""
    found = []
    for layer in _touched(seen, seen.port.positions):
        if layer not in _fits:
            options = (
                fit
                for other in layers_of(seen.pair.uses[0])
                for fit in _options(other, layer, seen.port.graph)
            )
            _fits[layer] = sorted(options, key=lambda fit: len(Convention.unlike(*fit.conventions)))[:1]
        found += _fits[layer]
    return found


def _touched(seen: Evidence, nodes: Iterable[int]) -> list[Layer]:
    """The port's layers that run any of these ops. Each step runs the same ops from the same lines."""
    graph = seen.port.graph

    def marks(nodes: Iterable[int]) -> set[object]:
        chosen = (graph.nodes[at] for at in nodes if graph.computes(at))
        return {(node.op, node.path, node.lines) for node in chosen}

    own = marks(nodes)
    return [layer for layer in layers_of(seen.pair.uses[1]) if own & marks(layer.step)]


def _options(theirs: Layer, ours: Layer, graph: Graph) -> Iterator[_Fit]:
    kernels = [layer.weights.kernel for layer in (theirs, ours)]
    if kernels[0].shape != kernels[1].shape or not is_close(*(np.sort(k, axis=None) for k in kernels)):
        return
    offsets = [offset for at in ours.step for offset in _added(graph, at)]
    for weights in (theirs.weights, ours.weights):
        first, second = (
            [
                (c, x, error)
                for x in layer.readings
                if x.shape[1] >= layer.states.shape[1] > 1
                for c, error in fitting(weights, x, layer.states, offsets).items()
            ]
            for layer in (theirs, ours)
        )
        for (wanted, x, error), (actual, own, _) in product(first, second):
            yield _Fit((wanted, actual), (x, own), ours, error)


def _added(graph: Graph, at: int) -> list[float]:
    """The plain numbers that this op adds."""
    node = graph.nodes[at]
    if node.kind != "add":
        return []
    constants = [graph.values[t] for t in node.inputs if t not in graph.data and graph.values[t].size == 1]
    arguments = [value for value in node.args.values() if type(value) in (int, float)]
    return [float(f"{float(np.ravel(value)[0]):.6g}") for value in (*constants, *arguments)]


@cause("rnn-convention", "structure")
def other_cell(seen: Evidence) -> Diagnosis | None:
    """An LSTM or GRU uses the same weights in another formula.

    - A GRU's reset gate scales the recurrent product in PyTorch, Flax and Keras. It scales the state before
      that product in ONNX by default, in Keras with `reset_after=False`, and in the original paper.
    - The update gate weights the old state in every framework; many textbooks let it weight the candidate.
    - Gates come as i, f, g, o, but i, o, f, g in ONNX and i, g, f, o in TensorFlow 1 and Haiku; a GRU's as
      r, z, n, but z, r, n in Keras and ONNX.
    - TensorFlow 1 and Haiku add 1 to the forget gate at each step. Keras's `unit_forget_bias` only sets the
      initial value, so nothing is added.
    - Old Keras models have hard sigmoid gates, with the slope 0.2; the hard sigmoid of today has 1/6.
    - A GRU's recurrent bias sits inside the reset gate's product, so it cannot be merged into the other.
    - The backward direction reads the sequence reversed, and its output has to be reversed again. Keras's
      `go_backwards` does not do that; `Bidirectional` does.

    The states typically move by 0.02 to 0.5. Keras has `reset_after` and `recurrent_activation`, ONNX has
    `linear_before_reset` and `activations`, and Flax has `gate_fn`. PyTorch's layers have no settings for
    these: write the cell out, or change the weights in the converter where that is enough.
    """
    for fit in seen.once(_fitted):
        wanted, actual = fit.conventions
        if names := wanted.unlike(actual):
            told = [_words(name, wanted, actual, seen.port.framework) for name in names]
            summary, fix = ("; ".join(parts) for parts in zip(*told, strict=True))
            node = _node(seen.port.graph, fit.layer.step, names[0])
            return Diagnosis(summary=summary, fix=fix, fixed_error=fit.error, node=node)
        if _is_only(fit, fit.inputs[0][:, ::-1]):
            summary, fix = _BACKWARD
            return Diagnosis(summary=summary, fix=fix, fixed_error=fit.error, node=fit.layer.step[-1])
    return None


@also("tensor-layout", "structure")
def along_the_batch(seen: Evidence) -> Diagnosis | None:
    for fit in seen.once(_fitted):
        if _is_only(fit, fit.inputs[0].swapaxes(0, 1)):
            return Diagnosis(
                summary="the port's recurrent layer steps along the batch, and the reference's along time",
                fix="pass batch_first=True, or " * (seen.port.framework == "torch")
                + "swap the first two axes of its input and output",
                fixed_error=fit.error,
                node=fit.layer.step[-1],
            )
    return None


def _is_only(fit: _Fit, rearranged: Array) -> bool:
    """Whether the port's layer reads this form of the reference's input, and not that input itself."""
    return is_close(rearranged, fit.inputs[1], within=RECORDED) and not is_close(
        *fit.inputs, within=100 * RECORDED
    )


@also("rnn-convention", "structure")
def reversed_otherwise(seen: Evidence) -> Diagnosis | None:
    """A backward direction's input or output: all of the region's result, or its second half."""
    view, graph = seen.port, seen.port.graph
    if not (layers := layers_of(seen.pair.uses[1])):
        return None
    computed = {t for at in graph.live if graph.computes(at) for t in graph.nodes[at].outputs}
    sources = [graph.producer[t] for t in graph.cone(view.inputs, computed).edge]
    before = _touched(seen, [*view.positions, *sources])
    values = np.sort(graph.values[view.result], axis=None)
    after = [
        layer
        for layer in layers
        if any(np.array_equal(values, np.sort(x, axis=None)) for x in layer.readings[:1])
    ]
    if not (before or after) or seen.real is None:
        return None
    expected, actual = (side.output(seen.real) for side in seen.sides)
    if expected.ndim != 3 or expected.shape != actual.shape or is_close(expected, actual, within=RECORDED):
        return None
    steps = {x.shape[1] for layer in before + after for x in layer.readings}
    for axis, start in product((0, 1), (0, expected.shape[-1] // 2)):
        errors = (
            relative(seen.reference.output(s), _flipped(view.output(s), axis, start)) for s in seen.samples
        )
        error = relative(expected, _flipped(actual, axis, start))
        if expected.shape[axis] in steps and error < RECORDED and max(errors) < RECORDED:
            if not before:
                return Diagnosis(summary=_BACKWARD[0], fix=_BACKWARD[1], fixed_error=error)
            return Diagnosis(
                summary="the backward direction's output is in the opposite order of time to the reference's",
                fix="reverse it along time, so that step t of both directions belongs to input t",
                fixed_error=error,
            )
    return None


def _flipped(y: Array, axis: int, start: int) -> Array:
    return np.concatenate([y[..., :start], np.flip(y[..., start:], axis)], axis=-1)


def _words(name: str, wanted: Convention, actual: Convention, framework: str) -> tuple[str, str]:
    """What differs, and the fix."""
    match name:
        case "order":
            ours, theirs = (", ".join(side.order) for side in (actual, wanted))
            fix = "split the gates as the reference does, or reorder the weights in the converter"
            return f"the port takes as gates {ours} the weights that the reference takes as {theirs}", fix
        case "ramp":
            ours, theirs = (
                "sigmoid(x)" if side.ramp is None else f"clip(x / {1 / side.ramp:g} + 0.5, 0, 1)"
                for side in (actual, wanted)
            )
            return f"the port's gates are {ours}, and the reference's {theirs}", f"use {theirs} for the gates"
        case "forget_bias":
            return (
                f"the port adds {actual.forget_bias:g} to the forget gate at each step, "
                f"and the reference {wanted.forget_bias:g}",
                f"add {wanted.forget_bias:g} there instead, or add "
                f"{wanted.forget_bias - actual.forget_bias:g} to that gate's bias in the converter",
            )
        case "reset_after":
            ours, theirs = ("after", "before") if actual.reset_after else ("before", "after")
            formula = (
                "n = tanh(x_n + r * (h @ u_n + b_n))"
                if wanted.reset_after
                else "n = tanh(x_n + (r * h) @ u_n + b_n)"
            )
            summary = (
                f"the port's GRU applies the reset gate {ours} the recurrent product, "
                f"and the reference's {theirs} it"
            )
            return summary, _RESET_FIXES.get((framework, wanted.reset_after), "") + formula
        case "update_keeps":
            ours, theirs = ("old state", "candidate") if actual.update_keeps else ("candidate", "old state")
            formula = "h = z * h + (1 - z) * n" if wanted.update_keeps else "h = (1 - z) * h + z * n"
            return f"the port's update gate weights the {ours}, and the reference's the {theirs}", formula
    uses = {
        "kept": "adds it to the recurrent product",
        "merged": "adds it outside the reset gate",
        "dropped": "leaves it out",
    }
    ours, theirs = uses[actual.recurrent_bias], uses[wanted.recurrent_bias]
    summary = f"the recurrent bias differs: the port {ours}, and the reference {theirs}"
    fixes = {
        "kept": "add the recurrent bias to the recurrent product, inside a GRU's reset gate"
        + "; nnx.GRUCell has none, so give it a dense_h with a bias" * (framework == "jax"),
        "merged": "add the recurrent bias to the input's bias instead",
        "dropped": "leave the recurrent bias out",
    }
    return summary, fixes[wanted.recurrent_bias]


def _node(graph: Graph, step: tuple[int, ...], name: str) -> int:
    """The op of a step that is written out at which this setting shows."""
    curves = [at for at in step if graph.nodes[at].kind == "other"]
    options = {
        "order": [at for at in step if len(graph.nodes[at].outputs) > 1][-1:] + curves,
        "ramp": curves,
        "forget_bias": [at for at in step if _added(graph, at)] + curves,
        "reset_after": curves[::-1],
        "recurrent_bias": curves[::-1],
    }
    return next(iter(options.get(name, ())), max(filter(graph.computes, step), default=step[-1]))
