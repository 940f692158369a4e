"""The way from a weight to the data, and the role that it shows."""

from dataclasses import dataclass

from xcheck.engine.graph import Graph
from xcheck.engine.runs import Run
from xcheck.tape.data import Node, RoleName, is_float

_SHIFTS, _SCALES = ("add", "sub"), ("mul", "div")


@dataclass(frozen=True)
class Route:
    name: str
    entry: int
    """The last tensor that holds just this weight's elements."""
    passed: frozenset[str]
    """The kinds of op on the way; being subtracted counts as `neg`."""
    is_parameter: bool

    @property
    def is_scaled(self) -> bool:
        return not self.passed.isdisjoint(_SCALES)

    def role(self, meeting: str, *, is_subtracted: bool = False) -> RoleName:
        """`meeting` is the kind of op that joins the route's end with the data."""
        if "root" in self.passed:
            return "variance"
        if meeting in _SHIFTS:
            is_mean = is_subtracted or "neg" in self.passed or (self.is_scaled and not self.is_parameter)
            return "mean" if is_mean else "bias"
        return "scale" if meeting in _SCALES else "table"


def routes(run: Run, tensor: int) -> list[Route]:
    """Of every weight behind a tensor that is made of weights alone."""
    graph = run.graph
    cone = graph.cone([tensor]).nodes
    needed = {tensor, *(source for at in cone for source in graph.nodes[at].inputs)}
    found = []
    for name in graph.weights_of(cone) or [graph.weight_names[tensor]]:
        weight, entry = run.own[name], graph.tape.weights[name]
        least = weight.value.shape[-1] if weight.gates else 0
        reached, passed = {entry}, set()
        for node in (graph.nodes[at] for at in graph.after([entry], cone)):
            if node.kind in ("move", "cast") and entry in node.inputs:
                kept = (t for t in node.outputs if t in needed and graph.values[t].size >= least)
                entry = next((t for t in kept if _is_plain(graph, node, t)), entry)
            passed.add("neg" if node.kind == "sub" and node.inputs[0] not in reached else node.kind)
            reached.update(node.outputs)
        found.append(Route(name, entry, frozenset(passed), weight.parameter))
    return found


def data_of(graph: Graph) -> set[int]:
    """What weights are applied to: the inputs, and constants that pass through layers, as positions may."""
    data = set(graph.data)
    for node in (graph.nodes[at] for at in graph.live):
        operands = [node.inputs[role.operand] for role in node.roles if role.name == "kernel"]
        if data.isdisjoint(node.inputs) and not graph.weighted.isdisjoint(operands):
            # Zeros are a recurrent layer's first state, which will be data on the next turn.
            fixed = (t for t in node.inputs if t not in graph.weighted and is_float(graph.values[t]))
            data.update(t for t in fixed if graph.values[t].ndim > 1 and graph.values[t].any())
        if not data.isdisjoint(node.inputs):
            data.update(node.outputs)
    return data


def _is_plain(graph: Graph, node: Node, output: int) -> bool:
    """Whether a move gives part of one tensor, or vectors end to end, and does not broadcast."""
    sizes = [graph.values[tensor].size for tensor in node.inputs if tensor in graph.weighted]
    return graph.values[output].size <= sum(sizes) and (
        len(sizes) == 1 or graph.values[output].squeeze().ndim == 1
    )
