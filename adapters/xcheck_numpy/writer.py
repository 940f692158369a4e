"""Writes a spec as calls of xcheck's own formulas. Plain NumPy is written only as the wording of a fix."""

from dataclasses import fields

from xcheck import ops
from xcheck.ops.base import Op
from xcheck.spec import written
from xcheck.spec.code import Code, call, quote
from xcheck.spec.draft import Builder, Draft, Inexpressible, Writer
from xcheck.tape.data import Shape

_TEMPLATE = """\
from xcheck import ops
from xcheck_numpy.formulas import Formulas


def forward(g, $parameters):
    $body
    return $outputs


def build():
    g = Formulas()
    return g.model(forward(g, $inputs))
"""


def _constructor(op: Op) -> Code:
    values = {
        field.name: getattr(op, field.name)
        for field in fields(op)
        if getattr(op, field.name) != field.default
    }
    nested = {name: _constructor(value) for name, value in values.items() if isinstance(value, Op)}
    return Code(call(f"ops.{type(op).__name__}", **values | nested))


def _formula(d: Draft, op: Op) -> str:
    for slot in op.slots(*(value.shape for value in d.values)):
        d.place(slot, slot)
    return call("g.apply", quote(d.name), _constructor(op), *d.operands)


def _softmax(d: Draft, op: ops.Softmax) -> str:
    shifted = f"x - x.max({op.axis}, keepdims=True)"
    total = f"np.exp({shifted}).sum({op.axis}, keepdims=True)"
    return f"{shifted} - np.log({total})" if op.log else f"np.exp({shifted}) / {total}"


def _flatten(d: Draft, op: ops.Flatten) -> str:
    return f"{d.writer.transpose(d.x, op.order)}.reshape(len({d.x}), -1)"


class NumpyWriter(Writer):
    title = "NumPy"
    channel_axis = -1
    template = _TEMPLATE
    arrays = "np"

    def builder(self, draft: Draft) -> Builder:
        return super().builder(draft) if draft.brief else _formula

    def variable(self, d: Draft, name: str, shape: Shape, trainable: bool) -> str:
        raise Inexpressible("a NumPy function has no weights")


WRITER = NumpyWriter(
    {
        ops.Combine: written.combine,
        ops.Flatten: _flatten,
        ops.Norm: written.norm,
        ops.Normalize: written.normalize,
        ops.Pad: written.pad,
        ops.Reshape: written.reshape,
        ops.Rotary: written.rotary,
        ops.Softmax: _softmax,
        ops.Transpose: written.transpose,
    }
)
