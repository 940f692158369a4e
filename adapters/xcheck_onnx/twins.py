"""Running one node again, as it was recorded or in float64."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, TypeAlias

import numpy as np
from onnx import NodeProto, TensorProto, numpy_helper

from xcheck.tape.data import Array
from xcheck.tape.live import Mode
from xcheck_onnx.catalogue import KINDS
from xcheck_onnx.formulas import FORMULAS
from xcheck_onnx.model import is_narrow, widened
from xcheck_onnx.nodes import all_nodes, attributes, set_attribute, subgraphs
from xcheck_onnx.sessions import Single, Value

_Twin: TypeAlias = Callable[[Sequence[Value]], Sequence[Value]]

_FLOATS = {number for name, number in TensorProto.DataType.items() if "FLOAT" in name}
_STASHING = ("GroupNormalization", "RMSNormalization", "SimplifiedLayerNormalization")


def flat(values: Sequence[Value]) -> list[Array]:
    return [array for value in values for array in (value if isinstance(value, list) else [value])]


def shaped(arrays: Sequence[Array], like: Sequence[Value]) -> list[Value]:
    rest = iter(arrays)
    return [[next(rest) for _ in value] if isinstance(value, list) else next(rest) for value in like]


def _wide(array: Array) -> Array:
    array = np.asarray(array)
    return array.astype(np.float64, copy=False) if "float" in array.dtype.name else array


class Rerun:
    """A node's step. In a wide replay every float is float64, even a rounded one."""

    def __init__(
        self,
        node: NodeProto,
        args: Mapping[str, Any],
        single: Callable[[NodeProto], Single],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
    ) -> None:
        self._node, self._args, self._single = node, args, single
        self._inputs, self._outputs = inputs, outputs

    def __call__(self, inputs: Sequence[Array], mode: Mode) -> list[Array]:
        if not mode.wide:
            return flat(self._recorded(shaped(inputs, self._inputs)))
        if self._node.op_type == "Cast" and is_narrow(flat(self._outputs)[0].dtype) and not mode.unrounded:
            return list(map(_wide, self._recorded(inputs)))  # It may saturate as well as round.
        if self._twin:
            with np.errstate(all="ignore"):
                results = flat(self._twin(shaped(inputs, self._inputs)))
        else:
            mode.exact = False
            narrowed = [x.astype(like.dtype) for x, like in zip(inputs, flat(self._inputs), strict=True)]
            results = flat(self._recorded(shaped(narrowed, self._inputs)))
        if not mode.unrounded and KINDS.get(self._node.op_type) != "move":
            dtypes = (like.dtype for like in flat(self._outputs))
            results = [np.asarray(y, d) if is_narrow(d) else y for y, d in zip(results, dtypes, strict=True)]
        return list(map(_wide, results))

    @cached_property
    def _recorded(self) -> Single:
        return self._single(self._node)

    @cached_property
    def _twin(self) -> _Twin | None:
        """The first way to run the node in float64 that works, and gives what was recorded."""
        inputs = shaped(list(map(_wide, flat(self._inputs))), self._inputs)
        for twin, is_trusted in self._candidates():
            try:
                with np.errstate(all="ignore"):
                    results = flat(twin(inputs))
                if _agree(results, flat(self._outputs), is_trusted):
                    return twin
            except Exception:  # Each runtime has its own exceptions for an op or a dtype that it lacks.
                continue
        return None

    def _candidates(self) -> Iterator[tuple[_Twin, bool]]:
        op = self._node.op_type
        if not any("float" in array.dtype.name for array in flat([*self._inputs, *self._outputs])):
            yield self._recorded, True
        elif op in FORMULAS:
            yield self._formula, False
        elif op in ("Resize", "Upsample") and self._args["mode"] == "nearest":
            yield self._nearest, False
        else:
            single = self._single(_widen(self._node))
            if op != "Attention":  # Its float64 kernel rounds the scale to float32.
                yield single, True
            if KINDS.get(op) != "opaque":  # A subgraph may hold an op that the reference runs in float32.
                yield _reference(single), False

    def _formula(self, inputs: Sequence[Value]) -> list[Value]:
        rest = iter(inputs)
        operands = [next(rest) if name else None for name in self._node.input]
        results = FORMULAS[self._node.op_type](self._args, flat(self._outputs)[0].shape[2:], *operands)
        return [result for result, name in zip(results, self._node.output, strict=False) if name]

    def _nearest(self, inputs: Sequence[Value]) -> list[Value]:
        """ONNX Runtime picks the elements, since a position on a boundary rounds its own way."""
        x = flat(inputs)[0]
        (picks,) = self._recorded([np.arange(x.size, dtype=np.int32).reshape(x.shape), *self._inputs[1:]])
        return [x.ravel()[picks]]


def _agree(results: Sequence[Array], recorded: Sequence[Array], is_trusted: bool) -> bool:
    """Loosely: this turns away a twin that means something else than the kernel, and judges no rounding."""
    for result, expected in zip(results, recorded, strict=True):
        if result.shape != expected.shape or result.dtype != _wide(np.empty(0, expected.dtype)).dtype:
            return False
        if not is_trusted and result.dtype.kind == "f":
            finite = np.isfinite(widened(expected))
            error = np.linalg.norm(result[finite] - _wide(expected)[finite])
            if not error <= (3e-2 if is_narrow(expected.dtype) else 1e-3) * np.linalg.norm(result[finite]):
                return False
    return True


def _reference(single: Single) -> _Twin:
    def evaluator() -> Any:
        from onnx.reference import ReferenceEvaluator  # Slow to import, and seldom needed.

        built = ReferenceEvaluator(single.graph, opsets=dict(single.opsets))
        for op in built.rt_nodes_:
            # A float32 attribute would narrow the Python floats that it meets, such as a cubic filter's.
            vars(op).update({key: float(x) for key, x in vars(op).items() if isinstance(x, np.float32)})
        return built

    made = cache(evaluator)
    return lambda inputs: [
        y if isinstance(y, list) else np.asarray(y)
        for y in made().run(None, dict(zip(single.inputs, inputs, strict=True)))
    ]


def _widen(original: NodeProto) -> NodeProto:
    """A copy in which each float dtype and stored tensor is float64, in subgraphs too."""
    copy = NodeProto()
    copy.CopyFrom(original)
    for node in all_nodes([copy]):
        # A narrow type in a subgraph is left, so that the twin fails rather than drop a rounding.
        floats = _FLOATS if node is copy else {TensorProto.FLOAT}
        settings = attributes(node)
        for name in ("to", "dtype", "output_dtype", "output_datatype", "softmax_precision"):
            if settings.get(name) in floats:
                set_attribute(node, name, TensorProto.DOUBLE)
        if node.op_type in _STASHING:
            set_attribute(node, "stash_type", TensorProto.DOUBLE)
        if node.op_type == "ConstantOfShape" and "value" not in settings:
            set_attribute(node, "value", numpy_helper.from_array(np.zeros(1)))
        tensors = [attribute.t for attribute in node.attribute if attribute.HasField("t")]
        for graph in subgraphs(node):
            tensors += graph.initializer
            graph.ClearField("value_info")
            for value in (*graph.input, *graph.output):
                held = (
                    value.type.sequence_type.elem_type if value.type.HasField("sequence_type") else value.type
                )
                if held.tensor_type.elem_type == TensorProto.FLOAT:
                    held.tensor_type.elem_type = TensorProto.DOUBLE
        for tensor in tensors:
            if tensor.data_type in floats:
                tensor.CopyFrom(numpy_helper.from_array(_wide(numpy_helper.to_array(tensor)), tensor.name))
    return copy
