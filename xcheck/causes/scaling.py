"""The model's input on another scale."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from xcheck.causes.evidence import Evidence, View
from xcheck.causes.fits.common import ARITHMETIC, CLOSE, arranged, neighbours, number, places, shortest
from xcheck.causes.fits.norms import fit_norms
from xcheck.causes.registry import Diagnosis, cause
from xcheck.causes.surgery import Twin, Twins, Unfit, error_after, is_close
from xcheck.engine.segments import has_attention
from xcheck.tape.data import Array, Shape, is_float

_MOST_CHANNELS = 8  # Longer lists are not printed.


@dataclass(frozen=True)
class _Line:
    """x * scale + offset. Each varies along one axis at most."""

    scale: Array
    offset: Array

    def placed(self, shape: Shape) -> Iterator["_Line"]:
        """Along each axis of another layout that may hold the channels."""
        scale, offset = (part.ravel() for part in np.broadcast_arrays(self.scale, self.offset))
        if scale.size == 1:
            yield _Line(scale, offset)
        for axis in (axis for axis, size in enumerate(shape) if size == scale.size > 1):
            along = (-1, *(1,) * (len(shape) - 1 - axis))
            yield _Line(scale.reshape(along), offset.reshape(along))

    def __str__(self) -> str:
        mean, std = -self.offset / self.scale, 1 / self.scale
        shifted = "x" if not mean.any() else f"(x {_signed(-mean)})"
        forms = [
            f"x{_step('*', self.scale)} {_signed(self.offset)}",
            f"x{_step('/', std)} {_signed(self.offset)}",
            f"{shifted}{_step('/', std)}",
        ]
        return min((form.strip() for form in forms), key=len)


@cause("input-scaling")
def other_scale(seen: Evidence) -> Diagnosis | None:
    """The sides scale or shift the model's input differently.

    Keras models often rescale inside (`Rescaling`, `Normalization`), where PyTorch leaves it to the data
    loader. Pixels may go to [0, 1], to [-1, 1] or through a mean and a deviation for each channel, which must
    be in the image's order of channels. The error is near 1, or in the hundreds if a division by 255 is
    missing.

    Apply the reference's scaling in the port. If the port rightly expects scaled data, compare it with its
    preprocessing in front.
    """
    graph = seen.reference.graph
    starts = [(link.reference, link.port) for link in seen.region.inputs]
    # Pixels that come as whole numbers are no activations, so no link leads to them.
    whole = [[t for t in v.graph.tape.inputs.values() if t in v.graph.reads(v.positions)] for v in seen.sides]
    if not starts and len(whole[0]) == len(whole[1]) == 1 and not is_float(graph.values[whole[0][0]]):
        starts = [(whole[0][0], whole[1][0])]
    for pair in starts:
        ends = [_prepared(view, start) for view, start in zip(seen.sides, pair, strict=True)]
        if ends[0] is None or ends[1] is None or tuple(ends) == pair:
            continue
        try:
            theirs, ours = _line(seen.reference, pair[0], ends[0]), _line(seen.port, pair[1], ends[1])
        except Unfit:
            continue
        if str(theirs) != str(ours) and not seen.once(fit_norms):
            for line in theirs.placed(seen.port.graph.values[ends[1]].shape):
                if (error := error_after(seen, partial(_rescaled, line, pair[1], ends[1]))) is not None:
                    return _diagnosis(theirs, ours, error, seen.port, ends[1])
    return None


def _diagnosis(theirs: _Line, ours: _Line, error: float, port: View, end: int) -> Diagnosis:
    said = [f"computes {line}" if str(line) != "x" else "leaves it as it is" for line in (theirs, ours)]
    before = port.graph.cone([end]).nodes
    steps = [at for at in before if at in port.nodes and port.nodes[at].kind in ("add", "sub", "mul", "div")]
    return Diagnosis(
        summary=f"from the input x, the port {said[1]}, and the reference {said[0]}",
        fix="remove this scaling" if str(theirs) == "x" else str(theirs),
        fixed_error=error,
        node=steps[-1] if steps else None,
    )


def _prepared(view: View, start: int) -> int | None:
    """The last float tensor that is a model's input after nothing but arithmetic with constants."""
    graph, found = view.graph, None

    def is_plain(tensor: int) -> bool:
        nodes = graph.cone([tensor]).nodes
        working = (graph.nodes[at] for at in nodes if not graph.data.isdisjoint(graph.nodes[at].inputs))
        return (
            all(node.kind in ARITHMETIC for node in working)
            and len(graph.data.intersection(graph.reads(nodes))) <= 1
            and not any(view.run.own[name].parameter for name in graph.weights_of(nodes))
        )

    if not is_plain(start):
        return None
    later = (graph.nodes[at] for at in graph.after([start], view.positions))
    for tensor in (start, *(t for node in later if node.kind in ARITHMETIC for t in node.outputs)):
        value = graph.values[tensor]
        if is_float(value) and value.size == graph.values[start].size and is_plain(tensor):
            found = tensor
    # Queries that are given as an input are scaled for the attention's sake.
    is_query = found is not None and has_attention(graph, list(neighbours(graph, found, forward=True)))
    return None if is_query else found


def _line(view: View, start: int, end: int) -> _Line:
    given = view.graph.values[start]
    x = given.astype(np.float64) if is_float(given) else given
    zero, one, y = (Twin(view, {start: v}).read(end)[0] for v in (np.zeros_like(x), np.ones_like(x), x))
    line = _Line(_varying(one - zero), _varying(zero))
    is_line = is_close(y, arranged(x, places(view, end, start), y.shape) * line.scale + line.offset)
    if not is_line or not line.scale.all() or (line.scale + line.offset).squeeze().ndim > 1:
        raise Unfit
    return line


def _rescaled(line: _Line, start: int, end: int, twins: Twins) -> Twins:
    port = twins[1]
    x = arranged(port.read(start)[0], places(port.view, end, start), port.view.graph.values[end].shape)
    return twins[0], port.fed({end: x * line.scale + line.offset})


def _varying(values: Array) -> Array:
    """Without the axes along which nothing changes."""
    for axis in range(values.ndim):
        if np.allclose(first := values.take([0], axis), values, rtol=CLOSE / 100, atol=0):
            values = first
    return values


def _listed(values: Array) -> str:
    if values.size > _MOST_CHANNELS:
        return f"[{', '.join(_rounded(values.flat[:3]))}, ...]"
    words = _rounded(values.flat)
    return words[0] if len(words) == 1 else f"[{', '.join(words)}]"


def _rounded(values: Iterable[float]) -> list[str]:
    def rounded(value: float) -> float:
        return shortest(value, lambda short: abs(short - value) <= 2 * CLOSE * abs(value))

    return [number(rounded(value)) for value in values]


def _step(sign: str, values: Array) -> str:
    return "" if (text := _listed(_varying(values))) == "1" else f" {sign} {text}"


def _signed(values: Array) -> str:
    if not values.any():
        return ""
    return f"- {_listed(_varying(-values))}" if (values <= 0).all() else f"+ {_listed(_varying(values))}"
