"""Plans made without YAML, and their native models run against the formulas."""

from dataclasses import dataclass

import numpy as np

from xcheck.frameworks import runtime
from xcheck.ops import LAYERS
from xcheck.ops.base import CHANNEL_AXIS, Value
from xcheck.spec.plan import Layer, Plan
from xcheck.spec.program import Program, draw_weights, write
from xcheck.tape.protocol import Inputs


def value_of(array):
    dtype = {"f": "float", "i": "int", "b": "bool"}[array.dtype.kind]
    return Value(array.shape, dtype, (int(array.min()), int(array.max())) if dtype == "int" else None)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def image(convention, channels, *space):
    return np.ascontiguousarray(np.moveaxis(normal(2, *space, channels), -1, CHANNEL_AXIS[convention]))


def plan_of(convention, inputs, layers):
    """`layers` maps each name to (kind, settings, *input names); by default it reads the layer before."""
    values = {name: value_of(array) for name, array in inputs.items()}
    made = []
    for name, (kind, stated, *reads) in layers.items():
        reads = reads or [list(values)[-1]]
        op = LAYERS[kind](**stated).resolve(convention, *(values[read] for read in reads))
        values[name] = Value(op.shape(*(values[read].shape for read in reads)))
        made.append(Layer(name, kind, stated, op, tuple(reads), "case.yaml:1"))
    return Plan(convention, tuple(inputs), tuple(made), values)


def formulas(plan, inputs, weights):
    """Every tensor, in float64."""
    known = {name: x.astype(float) if x.dtype.kind == "f" else x for name, x in inputs.items()}
    for layer in plan.layers:
        operands = tuple(known[name] for name in layer.inputs)
        slots = layer.op.slots(*(x.shape for x in operands))
        known[layer.name] = layer.op.apply(
            operands, {s: weights[f"{layer.name}.{s}"].astype(float) for s in slots}
        )
    return known


def error(actual, expected):
    if actual.shape != expected.shape:
        return np.inf
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)


@dataclass
class Built:
    program: Program
    side: object
    inputs: Inputs
    weights: dict
    expected: dict

    def errors(self):
        outputs = self.side.run(self.inputs, self.weights).values()
        return {name: error(y, want) for (name, want), y in zip(self.expected.items(), outputs, strict=True)}


def build(plan, inputs, framework, literal=None):
    program, weights = write(plan, framework, literal or {}), draw_weights(plan, 0)
    known = formulas(plan, inputs, weights)
    module = {"__name__": "model"}
    exec(compile(program.source, "model.py", "exec"), module)
    given = (*inputs.values(), *(known[name].astype(np.float32) for name in program.skipped))
    side = runtime(framework).side(module["build"]())
    expected = {layer.name: known[layer.name] for layer in plan.layers}
    return Built(program, side, Inputs(given), program.place(weights), expected)
