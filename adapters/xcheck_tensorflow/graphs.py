"""Running a concrete function's graph op by op, so that a SavedModel can be recorded."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from xcheck_tensorflow.internals import Op, called_graph, definition

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_LOOPS = ("While", "StatelessWhile")
_BRANCHES = ("If", "StatelessIf")
_OLD_CONTROL_FLOW = ("Switch", "Merge", "Enter")


def _stack(items: list[Any], *_: Any) -> Any:
    blank = tf.zeros_like(next(item for item in items if item is not None))
    return tf.stack([blank if item is None else item for item in items])


def _set_item(items: list[Any], index: Any, item: Any) -> list[Any]:
    at = int(index)
    return [*items[:at], *[None] * (at - len(items)), item, *items[at + 1 :]]


# Loops keep their tensors in lists, which a tape cannot hold; Python's stand in for them.
_LISTS: dict[str, Any] = {
    "TensorListReserve": lambda _, count: [None] * int(count),
    "EmptyTensorList": lambda *_: [],
    "TensorListFromTensor": lambda tensor, _: tf.unstack(tensor),
    "TensorListGetItem": lambda items, index, _: items[int(index)],
    "TensorListSetItem": _set_item,
    "TensorListPushBack": lambda items, item: [*items, item],
    "TensorListLength": lambda items: tf.constant(len(items)),
    "TensorListStack": _stack,
}


def can_open(graph: Any) -> bool:
    for operation in graph.get_operations():
        name = operation.type
        if definition(name) is None or name in _OLD_CONTROL_FLOW:
            return False
        if "_gradient_op_type" in operation.node_def.attr and name not in _CALLS:
            return False  # It has a custom gradient.
        called = [attr.name for attr in definition(name).attr if "func" in attr.type]
        if name in (*_CALLS, *_LOOPS, *_BRANCHES):
            if not all(can_open(called_graph(operation, attr)) for attr in called):
                return False
        elif name not in (*_LISTS, "Placeholder", "Identity"):
            dtypes = [tensor.dtype for tensor in (*operation.inputs, *operation.outputs)]
            if called or any(dtype == tf.variant or dtype != dtype.base_dtype for dtype in dtypes):
                return False
    return True


def run_graph(
    graph: Any, arguments: Sequence[Any], enter: Callable[[str], None], scope: str = ""
) -> list[Any]:
    """The graph's outputs. `enter` is told the dotted scope of each op before it runs."""
    known = {tensor.name: value for tensor, value in zip(graph.inputs, arguments, strict=True)}
    for operation in graph.get_operations():
        if operation.outputs and operation.outputs[0].name in known:
            continue
        inner = ".".join(filter(None, (scope, *operation.name.split("/")[:-1])))
        enter(inner)
        results = _run(operation, [known[tensor.name] for tensor in operation.inputs], enter, inner)
        known |= {tensor.name: result for tensor, result in zip(operation.outputs, results, strict=True)}
    return [known[tensor.name] for tensor in graph.outputs]


def _run(operation: Any, inputs: list[Any], enter: Callable[[str], None], scope: str) -> list[Any]:
    def call(attr: str, arguments: list[Any]) -> list[Any]:
        return run_graph(called_graph(operation, attr), arguments, enter, scope)

    name = operation.type
    if name in ("Identity", "PlaceholderWithDefault", "NoOp"):
        return inputs
    if name == "Const":
        return [tf.constant(tf.make_ndarray(operation.get_attr("value")), operation.outputs[0].dtype)]
    if name in _LISTS:
        return [_LISTS[name](*inputs)]
    if name in _CALLS:
        return call("f", inputs)
    if name in _BRANCHES:
        return call("then_branch" if inputs[0] else "else_branch", inputs[1:])
    if name in _LOOPS:
        while call("cond", inputs)[0]:
            inputs = call("body", inputs)
        return inputs
    attrs = {
        attr.name: _eager_attr(operation.get_attr(attr.name), attr.type) for attr in definition(name).attr
    }
    return Op(name, attrs, len(operation.outputs))(inputs)


def _eager_attr(value: Any, kind: str) -> Any:
    if isinstance(value, list):
        return [_eager_attr(each, kind) for each in value]
    if "shape" in kind:
        return None if value.unknown_rank else tf.TensorShape(value).as_list()
    return value.as_datatype_enum if "type" in kind else value
