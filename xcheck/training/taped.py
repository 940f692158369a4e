"""One recorded step of each side, as a pair that the engine judges like two models."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from xcheck.engine.edges import Images
from xcheck.engine.graph import Graph
from xcheck.engine.judging import Judgement, judge_pair
from xcheck.engine.masks import Recorded, with_constants
from xcheck.engine.pair import Pair
from xcheck.engine.runs import Run
from xcheck.tape.data import Tape
from xcheck.tape.protocol import Inputs
from xcheck.tape.training import LOSS, StepTape, Trainer
from xcheck.weights.mapping import WeightMap

_MOST_CALLS = 4


@dataclass(frozen=True)
class Taped:
    run: Run
    step: StepTape

    @classmethod
    def of(cls, plain: Run, trainer: Trainer, batch: Inputs, inputs: int, step: StepTape) -> "Taped":
        tape = _with_loss_marked(step.tape, inputs)
        side: Any = Recorded(trainer, tape)
        given = {name: tape.values[tensor] for name, tensor in tape.weights.items()}
        return cls(
            Run(plain.name, side, plain.about, plain.own, batch, given, Graph(tape), plain.is_remote), step
        )

    @property
    def loss(self) -> float:
        return float(self.run.graph.values[self.run.graph.tape.outputs[LOSS]].sum())

    @property
    def is_random(self) -> bool:
        return bool(self.run.graph.random_nodes())

    @property
    def draws(self) -> list[bytes]:
        graph = self.run.graph
        return [graph.values[n.outputs[0]].tobytes() for n in graph.random_nodes() if n.kind == "random"]

    def without_penalties(self) -> "Taped":
        """With 0 for each term of the loss that comes from the weights alone."""
        graph = self.run.graph
        terms = {
            tensor: np.zeros_like(graph.values[tensor])
            for node in (graph.nodes[at] for at in graph.live)
            if node.outside and node.kind in ("add", "sub", "move") and not graph.data.isdisjoint(node.inputs)
            for tensor in node.inputs
            if tensor in graph.weighted and tensor not in graph.data and graph.values[tensor].size == 1
        }
        return replace(self, run=with_constants(self.run, terms)) if terms else self

    @property
    def state(self) -> dict[str, int]:
        """The buffers whose new value comes from the batch."""
        return {name: t for name, t in self.step.state.items() if t in self.run.graph.data}


def judge_step(reference: Taped, port: Taped, weights: WeightMap, images: Images) -> Judgement:
    pair = Pair(reference.run, port.run, weights)
    outputs = {} if port.step.tape.failure else {LOSS: LOSS}
    return judge_pair(pair, images, outputs, _anchors(pair))


def _with_loss_marked(tape: Tape, inputs: int) -> Tape:
    """Afterwards `outside` marks the loss, and a target that no layer reads is a constant.

    So labels are never probed, and a loss that the model computes itself is still the loss.
    """
    graph = Graph(tape)
    layers = list(filter(graph.is_layer, range(len(tape.nodes))))
    read = set(graph.reads(graph.cone(t for at in layers for t in tape.nodes[at].inputs).nodes))
    read.update(t for at in layers for t in tape.nodes[at].inputs)
    kept = {n: t for n, t in tape.inputs.items() if int(n.partition(".")[0]) < inputs or t in read}
    labelled = set(graph.after(set(tape.inputs.values()) - set(kept.values()), range(len(tape.nodes))))
    inside = [at for at, node in enumerate(tape.nodes) if not node.outside and at not in labelled]
    model = set(graph.cone(t for at in (*layers, *inside) for t in tape.nodes[at].outputs).nodes)
    nodes = tuple(replace(node, outside=at not in model) for at, node in enumerate(tape.nodes))
    return replace(tape, nodes=nodes, inputs=kept)


def _anchors(pair: Pair) -> Mapping[int, list[int]]:
    """A step may call the model twice, and the sides in either order."""
    calls: list[dict[str, list[int]]] = [defaultdict(list), defaultdict(list)]
    for uses, found in zip(pair.uses, calls, strict=True):
        for at, kernels in uses.kernels_at.items():
            for name in dict.fromkeys(name for kernel in kernels for name in kernel.sources):
                found[name].append(at)
        for use in uses.others:
            if use.role.name == "bias" and not use.host and use.value.ndim == 1:
                found[use.name].append(use.node)
    anchors: dict[int, dict[int, None]] = defaultdict(dict)
    for name, nodes in calls[1].items():
        for source in pair.map.sources(name):
            twins = calls[0].get(source, [])
            count = _MOST_CALLS if max(len(twins), len(nodes)) <= _MOST_CALLS else 1
            for turn, at in enumerate(nodes[:count]):
                anchors[at] |= dict.fromkeys([*twins[turn : turn + 1], *twins[:count]])
    return {at: list(twins) for at, twins in anchors.items() if twins}
