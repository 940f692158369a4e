"""Builds an ONNX graph from calls such as `g.Relu(x)`, noting the line that made each node."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET, IR_VERSION = 23, 11


@dataclass(frozen=True)
class Tensor:
    graph: "Graph"
    name: str

    def _with(self, op: str, other: "Tensor | float") -> "Tensor":
        return self.graph.node(op, self, other if isinstance(other, Tensor) else float(other))

    def __add__(self, other: "Tensor | float") -> "Tensor":
        return self._with("Add", other)

    def __sub__(self, other: "Tensor | float") -> "Tensor":
        return self._with("Sub", other)

    def __mul__(self, other: "Tensor | float") -> "Tensor":
        return self._with("Mul", other)

    def __truediv__(self, other: "Tensor | float") -> "Tensor":
        return self._with("Div", other)

    def __pow__(self, other: "Tensor | float") -> "Tensor":
        return self._with("Pow", other)

    __rmul__ = __mul__


class Graph:
    """An attribute with a capital is that operator. Its operands are tensors, None, or numbers and lists."""

    def __init__(self) -> None:
        self._graph = onnx.GraphProto(name="model")

    def __getattr__(self, op: str) -> Callable[..., Tensor]:
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self.node, op)

    def input(self, name: str, dtype: str, shape: Sequence[int]) -> Tensor:
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._graph.input.append(helper.make_tensor_value_info(name, element, shape))
        return Tensor(self, name)

    def weight(self, name: str, shape: Sequence[int]) -> Tensor:
        self._graph.initializer.append(numpy_helper.from_array(np.zeros(shape, np.float32), name))
        return Tensor(self, name)

    def constant(self, value: Any) -> Tensor:
        array = np.array(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        return self.node("Constant", value=numpy_helper.from_array(array))

    def node(self, op: str, /, *operands: Any, **attributes: Any) -> Tensor:
        """Its first output."""
        inputs = [
            "" if x is None else (x if isinstance(x, Tensor) else self.constant(x)).name for x in operands
        ]
        name = f"{op}:{len(self._graph.node)}"
        node = helper.make_node(op, inputs, [name], name)
        declared = onnx.defs.get_schema(op, OPSET).attributes
        for key, value in attributes.items():
            is_float = key in declared and declared[key].type == onnx.defs.OpSchema.AttrType.FLOAT
            node.attribute.append(helper.make_attribute(key, float(value) if is_float else value))
        node.metadata_props.add(key="xcheck.line", value=_calling_line())
        self._graph.node.append(node)
        return Tensor(self, name)

    def model(self, outputs: Sequence[Tensor]) -> onnx.ModelProto:
        """The outputs are named by their positions, as the parts of a tuple are."""
        given = {value.name for value in self._graph.input}
        made = [self.node("Identity", output) if output.name in given else output for output in outputs]
        names = {output.name: str(at) for at, output in enumerate(made)}
        for node in self._graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        for name in names.values():
            self._graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(self._graph, opset_imports=opsets, ir_version=IR_VERSION)


def _calling_line() -> str:
    frame = inspect.currentframe()
    while frame and frame.f_globals is globals():
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
