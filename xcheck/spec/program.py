"""A plan as the source of an ordinary model in one framework."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from string import Template
from typing import Any, TypeAlias, cast

import numpy as np

from xcheck.errors import XcheckError
from xcheck.frameworks import adapters
from xcheck.ops import Flatten, GlobalPool, Pool, Reshape, Resize, Transpose
from xcheck.ops.base import CHANNEL_AXIS, Op, Value
from xcheck.ops.conv import Convolution
from xcheck.spec.code import Code, Names, call, quote
from xcheck.spec.draft import Draft, Inexpressible, Writer
from xcheck.spec.plan import Plan
from xcheck.spec.weights import draw_weights
from xcheck.tape.data import Array, Shape

__all__ = ["Inexpressible", "Literals", "Program", "draw_weights", "wording", "write"]

_DTYPES = {"float": "float32", "int": "int64", "bool": "bool"}
_LITERAL = "  # literal"

Literals: TypeAlias = Mapping[str, Mapping[str, Any]]
"""The layers that are not translated, each with its native arguments."""


@dataclass(frozen=True)
class Program:
    plan: Plan
    framework: str
    literal: Literals
    source: str
    """A module whose `build()` returns the model.

    The model takes `inputs` by position. It returns a tuple of every layer's output, in the plan's order.
    """
    layer_at: Mapping[int, str]
    """The layer that each line constructs or calls. A helper function's lines belong to none."""
    skipped: Mapping[str, str]
    """The layers that the framework cannot express exactly, with the reason."""
    _drafts: Mapping[str, Draft]

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*self.plan.inputs, *self.skipped)

    def code_of(self, layer: str) -> dict[int, str]:
        """Its lines by number, without the mark of a literal layer. The namesake's leads, else the last."""
        rows, draft = self.source.splitlines(), self._drafts.get(layer)
        numbers = [number for number, owner in self.layer_at.items() if owner == layer]
        main = next((n for n in numbers if draft and f"{draft.callee}(" in rows[n - 1]), numbers[-1])
        numbers.sort(key=lambda number: number != main)
        return {number: rows[number - 1].strip().partition(_LITERAL)[0] for number in numbers}

    def unplaced(self, layer: str) -> dict[str, Shape]:
        """The formula's weights that a literal layer has no place for."""
        if layer not in self.literal:
            return {}
        draft = self._drafts[layer]
        slots = draft.op.slots(*(value.shape for value in draft.values))
        marks = {name: np.full(slots[name].shape, at, np.int8) for at, name in enumerate(slots, start=1)}
        placed = {mark for make in draft.placings.values() for mark in np.unique(make(marks))}
        return {name: mark.shape for name, mark in marks.items() if mark.flat[0] not in placed}

    def place(self, weights: Mapping[str, Array]) -> dict[str, Array]:
        """The model's weights, by its side's names, rearranged from those of `draw_weights`.

        Elements that have no source are zero. A literal layer's weight is left out if the formula lacks it,
        or gives it another shape.
        """
        placed: dict[str, Array] = {}
        for layer, draft in self._drafts.items():
            names = draft.op.slots(*(value.shape for value in draft.values))
            slots = {slot: weights[f"{layer}.{slot}"] for slot in names}
            placed |= {name: np.ascontiguousarray(make(slots)) for name, make in draft.placings.items()}
        return placed


def write(plan: Plan, framework: str, literal: Literals, *, every_layer: bool = True) -> Program:
    """Without `every_layer`, the model returns only its last layer's output."""
    writer, names, images = _writer(framework), Names(), _images(plan)
    variables = {name: names.new(name) for name in (*plan.inputs, *(layer.name for layer in plan.layers))}
    drafts: dict[str, Draft] = {}
    skipped: dict[str, str] = {}
    body: list[tuple[str, str]] = []
    for layer in plan.layers:
        operands = tuple(variables[name] for name in layer.inputs)
        values = tuple(plan.values[name] for name in layer.inputs)
        draft = Draft(writer, layer.op, variables[layer.name], operands, values, names, layer.kind)
        draft.foreign = layer.name in literal and framework not in (plan.convention, "numpy")
        if draft.foreign or literal.get(layer.name):
            draft.stated, draft.native = layer.stated, literal[layer.name]
        if draft.foreign and isinstance(layer.op, Flatten) and layer.inputs[0] in images:
            draft.op = Flatten(order=tuple(draft.own_order(CHANNEL_AXIS[plan.convention])))
        try:
            expression = draft.write()
        except Inexpressible as reason:
            skipped[layer.name] = str(reason)
            body.append((layer.name, f"# {draft.name} is given: {reason}"))
        except XcheckError as error:
            raise XcheckError(f"{layer.line}: literal layer {layer.name!r}: {error}") from None
        else:
            drafts[layer.name] = draft
            body += [(layer.name, line) for line in draft.statements]
            body.append((layer.name, f"{draft.name} = {expression}{_comment(draft)}"))

    taken = {variables[name]: plan.values[name] for name in (*plan.inputs, *skipped)}
    declared = (call("g.input", quote(name), quote(_DTYPES[v.dtype]), v.shape) for name, v in taken.items())
    template = Template(writer.template).safe_substitute(
        parameters=", ".join(taken),
        inputs=", ".join(declared),
        outputs=quote(
            tuple(Code(variables[layer.name]) for layer in plan.layers[0 if every_layer else -1 :])
        ),
    )
    helpers = dict.fromkeys(helper for draft in drafts.values() for helper in draft.helpers)
    blocks: dict[str, Sequence[tuple[str | None, str]]] = {
        "$helpers": [(None, line) for helper in helpers for line in f"\n\n{helper}".splitlines()],
        "$setup": [(name, line) for name, draft in drafts.items() for line in draft.setup],
        "$body": body,
    }
    lines = list(_expand(template, blocks))
    layer_at = {number: layer for number, (layer, _) in enumerate(lines, start=1) if layer is not None}
    source = "".join(f"{text}\n" for _, text in lines)
    return Program(plan, framework, literal, source, layer_at, skipped, drafts)


def wording(framework: str, op: Op, *inputs: Value) -> str:
    """The op in the framework's own words, on an input `x` in its own image layout.

    One line, unless the op has to be written out. Raises `Inexpressible` if the framework has no exact form.
    """
    operands = (
        "x",
        *(f"x{at}" if value.dtype == "float" else "mask" for at, value in enumerate(inputs[1:], 2)),
    )
    draft = Draft(_writer(framework), op, "layer", operands, inputs, brief=True)
    expression = draft.write()
    if len(draft.setup) == 1 and not draft.statements:
        target, _, constructor = draft.setup[0].partition(" = ")
        if expression.count(f"{target}(") == 1:
            return constructor if expression == f"{target}(x)" else expression.replace(target, constructor)
    return "\n".join([*dict.fromkeys(draft.helpers), *draft.setup, *draft.statements, expression])


def _writer(framework: str) -> Writer:
    return cast(Writer, import_module(adapters()[framework].writer).WRITER)


def _comment(draft: Draft) -> str:
    return (f"  # {'; '.join(draft.notes)}" if draft.notes else "") + _LITERAL * draft.literal


def _expand(
    template: str, blocks: Mapping[str, Sequence[tuple[str | None, str]]]
) -> Iterator[tuple[str | None, str]]:
    """Each line, with its layer."""
    for line in template.splitlines():
        indent = line.partition("$")[0]
        yield from [(layer, indent + text) for layer, text in blocks.get(line.strip(), ())]
        if line.strip() not in blocks:
            yield None, line


def _images(plan: Plan) -> set[str]:
    """The tensors that a port would hold in its own image layout."""
    images = {name for name in plan.inputs if len(plan.values[name].shape) >= 4}
    for layer in plan.layers:
        keeps = layer.inputs[0] in images and not isinstance(layer.op, Reshape | Transpose)
        makes = isinstance(layer.op, Convolution | Pool | GlobalPool | Resize)
        if (keeps or makes) and len(plan.values[layer.name].shape) >= 3:
            images.add(layer.name)
    return images
