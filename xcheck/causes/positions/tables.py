"""Finding the tables of positions that a region adds to its activations."""

from dataclasses import dataclass

import numpy as np

from xcheck.causes.attention.sites import is_product, steps_to
from xcheck.causes.evidence import Evidence, View
from xcheck.causes.positions.frequencies import settings_of
from xcheck.causes.surgery import activations
from xcheck.tape.data import Array


@dataclass(frozen=True)
class Table:
    tensor: int
    node: int
    """The op that picks its rows, or else adds it."""
    settings: dict[str, str]
    """In words, by name."""


def tables(seen: Evidence, view: View) -> list[Table]:
    graph = view.graph
    found = [
        Table(graph.nodes[at].outputs[0], at, _rows(view, graph.nodes[at].outputs[0]))
        for at in view.of_kind("move")
        if _counts(view, at)
    ]
    for at in view.of_kind("add"):
        fixed = [
            t for t in view.nodes[at].inputs if t not in graph.signals and _varying(graph.values[t]).ndim > 1
        ]
        if len(fixed) != 1 or _is_other_bias(view, at, fixed[0]):
            continue
        [tensor] = fixed
        cone = graph.cone([tensor]).nodes
        names = [graph.weight_names[tensor]] if tensor in graph.weight_names else graph.weights_of(cone)
        if learned := [name for name in names if view.run.own[name].parameter]:
            # With other values in the table, the fault would be the weight's.
            if view.index == 0 or all(map(seen.pair.is_same, learned)):
                lookups = [n for n in cone if any(role.name == "table" for role in graph.nodes[n].roles)]
                found.append(
                    Table(
                        tensor,
                        lookups[-1] if lookups else at,
                        {"kind": "a learned table"} | _rows(view, tensor),
                    )
                )
        elif (settings := _sinusoids(_varying(graph.values[tensor]))) is not None:
            found.append(Table(tensor, at, {"kind": "sinusoids"} | settings))
    return found


def _counts(view: View, at: int) -> bool:
    """Whether the node looks up positions that were counted from a padding mask."""
    graph, node = view.graph, view.nodes[at]
    indices = [tensor for tensor in node.inputs if graph.values[tensor].dtype.kind in "iu"]
    is_lookup = any(role.name == "table" for role in node.roles)
    return is_lookup and any("cumsum" in graph.nodes[n].op.lower() for n in graph.cone(indices).nodes)


def _is_other_bias(view: View, at: int, tensor: int) -> bool:
    """That of attention scores, or of a norm or a projection with several axes."""
    graph = view.graph
    steps = steps_to(graph, graph.nodes[at].outputs[0])
    source = graph.producer.get(activations(graph, steps[-1])[0]) if steps else None
    if source is not None and is_product(graph, source):
        return True
    uses = [use for use in view.weights("bias") if use.node == at]
    size = graph.values[tensor].size
    return any(use.host for use in uses) or any(use.value.size == size for use in view.weights("scale"))


def _varying(table: Array) -> Array:
    """Without the axes along which it only repeats."""
    repeats = [(table == table.take([0], axis)).all() for axis in range(table.ndim)]
    return np.asarray(table[tuple(0 if is_same else slice(None) for is_same in repeats)])


def _rows(view: View, tensor: int) -> dict[str, str]:
    graph = view.graph
    weights = [t for t in graph.cone([tensor], graph.weight_names).edge if graph.values[t].ndim > 1]
    if len(weights) != 1 or graph.values[weights[0]].shape[-1] != graph.values[tensor].shape[-1]:
        return {}
    whole, read = (graph.values[t].reshape(-1, graph.values[t].shape[-1]) for t in (weights[0], tensor))
    numbers = {row.tobytes(): number for number, row in enumerate(whole)}
    rows = [numbers.get(row.tobytes(), -1) for row in read]
    return (
        {} if -1 in rows else {"rows": f"rows {rows[0]} to {max(rows) if rows[0] < max(rows) else min(rows)}"}
    )


def _sinusoids(table: Array) -> dict[str, str] | None:
    """None if the table is not made of sines and cosines; else as many settings as can be told."""
    if np.abs(table).max() > 1.001:
        return None
    fallback: dict[str, str] | None = None
    for rows in (table.reshape(-1, table.shape[-1]), table.reshape(len(table), -1).T):
        if rows.shape[1] % 2:
            continue
        half = rows.shape[1] // 2
        for order, a, b in (
            ("interleaved", rows[:, 0::2], rows[:, 1::2]),
            ("in two halves", rows[:, :half], rows[:, half:]),
        ):
            if np.allclose(np.hypot(a, b), 1, atol=1e-5):
                is_sine_first = np.abs(a[:, -1]).sum() < np.abs(b[:, -1]).sum()
                turns = (b + 1j * a if is_sine_first else a + 1j * b).astype(np.complex128)
                names = "sines and cosines" if is_sine_first else "cosines and sines"
                return {"order": f"{names} {order}", "length": f"{len(rows)} positions"} | settings_of(turns)
        # Unpaired or two-dimensional waves still have a mean square near one half in every row.
        if (
            (np.abs(np.square(rows).mean(axis=1) - 0.5) < 0.2).all()
            and rows.max() > 0.99
            and len(np.unique(rows)) > 4
        ):
            fallback = {}
    return fallback
