"""Another activation, or another form of the same one."""

from collections.abc import Iterator

import numpy as np

from xcheck.causes.evidence import Evidence
from xcheck.causes.fits.common import NEAR, code, recorded
from xcheck.causes.fits.curves import IDENTITY, Curve, Curves, as_silu, fit_curves
from xcheck.causes.registry import Diagnosis, cause
from xcheck.engine.graph import Graph
from xcheck.engine.measure import relative

_LONGEST = 12  # Ops in an activation that is written out.
_POINTS = 64


@cause("gelu-approximation")
def other_gelu(seen: Evidence) -> Diagnosis | None:
    """The sides use different forms of GELU.

    GELU is x * Phi(x), exactly by erf, or approximately by tanh or by x * sigmoid(1.702 x). `jax.nn.gelu`,
    Flax and `keras.ops.gelu` approximate with tanh by default; PyTorch, ONNX, `tf.nn.gelu` and
    `keras.activations.gelu` are exact. The tanh form is off by about 2e-4 and the sigmoid form by about
    1e-2: little enough to pass a loose tolerance, and enough to change a deep model's predictions.

    In PyTorch and ONNX, `approximate` is "none" or "tanh"; in JAX, Keras and TensorFlow, False or True.
    """
    found = seen.once(fit_curves)
    if found is None or not found.reference.name == found.port.name == "gelu":
        return None
    summary = f"the port's GELU is {found.port.setting}, and the reference's is {found.reference.setting}"
    return _diagnosis(seen, found, summary)


@cause("activation-parameter")
def other_parameter(seen: Evidence) -> Diagnosis | None:
    """The same activation has another slope, cap, alpha or beta.

    Leaky ReLU's slope defaults to 0.01 in PyTorch, JAX and ONNX, to 0.2 in Keras's and TensorFlow's
    functions, and to 0.3 in Keras's layer: an error of 0.2 to 0.3. Hard sigmoid's slope is 1/6, but 0.2 in
    ONNX and Keras 2: about 7e-2. A ReLU without ReLU6's cap differs only on large inputs.

    State the value: `negative_slope` in PyTorch, JAX and Keras, and `alpha` in `tf.nn.leaky_relu` and ONNX.
    """
    found = seen.once(fit_curves)
    if found is None or not _is_same_family(found):
        return None
    theirs, ours = as_silu(found.reference), as_silu(found.port)
    plain = {"relu": "no cap", "silu": "beta 1", "hard_tanh": "bounds -1 and 1"}.get(ours.name)
    wanted, got = (curve.setting or plain for curve in (theirs, ours))
    summary = f"the port's {ours.name} has {got}, and the reference's has {wanted}"
    return _diagnosis(seen, found, summary)


@cause("activation-function")
def other_function(seen: Evidence) -> Diagnosis | None:
    """The sides apply different activation functions, or only one of them applies any.

    Activations are often named in a configuration or left to a default: a Keras layer takes its own as an
    argument, PyTorch's transformer layers default to ReLU, and gated blocks come with SiLU (SwiGLU) or GELU
    (GEGLU). The error runs from about 3e-2, between similar curves such as SiLU and Mish, to 1.

    Use the reference's function. If one side alone ends in a sigmoid, check what its loss expects.
    """
    found = seen.once(fit_curves)
    if found is None or found.reference.name == found.port.name or _is_same_family(found):
        return None
    summary = f"the port applies {found.port} where the reference applies {found.reference}"
    if IDENTITY in (found.reference, found.port):
        having, lacking = seen.sides if found.port is IDENTITY else seen.sides[::-1]
        curve = found.reference if found.port is IDENTITY else found.port
        if _count(lacking.graph, curve) >= _count(having.graph, curve) > 0:
            summary += f"; both have as many of {curve.name}, so it may only be misplaced"
            return Diagnosis(summary=summary, fix=None, confirmed=False)
    return _diagnosis(seen, found, summary)


def _is_same_family(found: Curves) -> bool:
    names = found.reference.name, found.port.name
    return names != ("gelu", "gelu") and as_silu(found.reference).name == as_silu(found.port).name


def _diagnosis(seen: Evidence, found: Curves, summary: str) -> Diagnosis:
    wanted = found.reference
    written = code(seen, wanted.op, recorded(seen.port).shape) if wanted.op else None
    fix = "remove this activation" if wanted is IDENTITY else written or f"use {wanted}"
    if found.port is IDENTITY:
        fix = f"apply {written or wanted} here"
    curved = seen.port.of_kind("other", "opaque")
    return Diagnosis(
        summary=summary, fix=fix, fixed_error=found.fixed_error, node=curved[-1] if curved else None
    )


def _count(graph: Graph, curve: Curve) -> int:
    """How often the whole model applies this function."""

    def points(tensor: int) -> np.ndarray:
        value = graph.values[tensor]
        return value.flat[:: max(value.size // _POINTS - 1, 1)].astype(np.float64)

    def later(tensor: int) -> Iterator[int]:
        first = graph.readers[tensor][0]
        for at in graph.after([tensor], range(first, min(first + 3 * _LONGEST, len(graph.nodes))))[:_LONGEST]:
            yield from (
                t for t in graph.nodes[at].outputs if graph.values[t].shape == graph.values[tensor].shape
            )

    results = set()
    for tensor in (t for t in graph.signals if graph.readers.get(t)):
        x = points(tensor)
        if relative(x, y := curve.apply(x)) > NEAR:
            results.add(next((t for t in later(tensor) if relative(y, points(t)) < NEAR), None))
    return len(results - {None})
