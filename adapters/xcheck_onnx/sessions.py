"""Running graphs in ONNX Runtime."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import onnxruntime as ort
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from xcheck.tape.data import Array
from xcheck_onnx.catalogue import KINDS
from xcheck_onnx.nodes import all_nodes, attributes, reads, set_attribute

Value: TypeAlias = Array | list[Array]
"""A tensor or a sequence."""

_LARGE = 1024  # Shape inference reads smaller tensors, so they stay in the graph.
_FATAL = 4
_TYPES = {f"tensor({name.lower()})": number for name, number in TensorProto.DataType.items()}


class Session:
    """Also takes and returns the dtypes that NumPy has only through `ml_dtypes`, by way of casts."""

    def __init__(self, model: ModelProto, options: ort.SessionOptions) -> None:
        graph = model.graph
        self._inputs = [value.name for value in graph.input]
        self._foreign: dict[int, np.dtype[Any]] = {}
        for value in graph.input:
            if _is_foreign(to := value.type.tensor_type.elem_type):
                graph.node.insert(0, helper.make_node("Cast", [f"{value.name}:float"], [value.name], to=to))
                value.CopyFrom(helper.make_tensor_value_info(f"{value.name}:float", TensorProto.FLOAT, None))
        self._feeds = [value.name for value in graph.input]
        self._session = _open(model, options)
        for at, output in enumerate(self._session.get_outputs()):
            if _is_foreign(number := _TYPES.get(output.type, 0)):
                self._foreign[at] = helper.tensor_dtype_to_np_dtype(number)
                graph.node.append(
                    helper.make_node("Cast", [output.name], [f"{output.name}:out"], to=TensorProto.FLOAT)
                )
                graph.output[at].CopyFrom(ValueInfoProto(name=f"{output.name}:out"))
        if self._foreign:
            self._session = _open(model, options)

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        feeds = {
            feed: value if feed == name else value.astype(np.float32)
            for feed, name, value in zip(self._feeds, self._inputs, values, strict=True)
        }
        results = self._session.run(None, feeds, _quiet())
        return [r.astype(self._foreign[at]) if at in self._foreign else r for at, r in enumerate(results)]


def run_model(bare: ModelProto, tensors: Mapping[str, Array], feeds: Mapping[str, Array]) -> list[Any]:
    """The outputs, with ONNX Runtime's default optimisation."""
    model, options = _seeded(bare), _options()
    large = _store_small(model, tensors)
    files = [f"tensor{number}" for number in range(len(large))]
    for file, (name, value) in zip(files, large.items(), strict=True):
        dtype = helper.np_dtype_to_tensor_dtype(value.dtype)
        tensor = model.graph.initializer.add(name=name, dims=value.shape, data_type=dtype)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=file)
    if large:  # The arrays stand in for files of external data, which spares two copies of each.
        buffers = list(large.values())
        options.add_external_initializers_from_files_in_memory(files, buffers, [b.nbytes for b in buffers])
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    values = [feeds[value.name] for value in model.graph.input]
    return Session(model, options)(values)


def run_all(bare: ModelProto, tensors: Mapping[str, Array], feeds: Mapping[str, Array]) -> dict[str, Any]:
    """What every node returns, without optimisation. Large weights are fed, which spares their copy."""
    model = _seeded(bare)
    graph = model.graph
    large = _store_small(model, tensors)
    graph.input.extend(_declared(name, value) for name, value in large.items())
    declared = {"", *(value.name for value in graph.output)}
    graph.output.extend(
        ValueInfoProto(name=n) for node in graph.node for n in node.output if n not in declared
    )
    names, values = [value.name for value in graph.output], [{**feeds, **large}[v.name] for v in graph.input]
    return dict(zip(names, Session(model, _options(plain=True))(values), strict=True))


class Single:
    """One node as a model of its own. Equal nodes share a session, across models too."""

    def __init__(self, node: NodeProto, opsets: Mapping[str, int], ir_version: int) -> None:
        inputs = reads(node)
        own = NodeProto(op_type=node.op_type, domain=node.domain, attribute=node.attribute)
        # A subgraph refers to what it captures by name.
        is_flat = KINDS.get(node.op_type) != "opaque"
        own.input.extend(name and (f"x{at}" if is_flat else name) for at, name in enumerate(node.input))
        own.output.extend(name and (f"y{at}" if is_flat else name) for at, name in enumerate(node.output))
        self.inputs = [name for name in own.input if name] if is_flat else inputs
        self.opsets = opsets
        imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
        outputs = [ValueInfoProto(name=name) for name in own.output if name]
        self.graph = helper.make_graph([own], "node", [], outputs)
        self._model = _seeded(
            ModelProto(graph=self.graph, opset_import=imports, ir_version=ir_version)
        ).SerializeToString()

    def __call__(self, values: Sequence[Value]) -> list[Any]:
        feeds = dict(zip(self.inputs, values, strict=True))
        types = tuple((name, isinstance(value, list), _dtype(value)) for name, value in feeds.items())
        return _cached(self._model, types)(list(feeds.values()))


@lru_cache(maxsize=1024)
def _cached(serialized: bytes, types: tuple[tuple[str, bool, np.dtype[Any]], ...]) -> Session:
    model = ModelProto.FromString(serialized)
    for name, is_sequence, dtype in types:
        declare = helper.make_tensor_sequence_value_info if is_sequence else helper.make_tensor_value_info
        model.graph.input.append(declare(name, helper.np_dtype_to_tensor_dtype(dtype), None))
    options = _options(plain=True)
    options.intra_op_num_threads = 1  # Otherwise each of hundreds of sessions keeps a pool of threads.
    return Session(model, options)


def _dtype(value: Value) -> np.dtype[Any]:
    return (
        next((item.dtype for item in value), np.dtype(np.float32)) if isinstance(value, list) else value.dtype
    )


def _declared(name: str, value: Array) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def _is_foreign(number: int) -> bool:
    return bool(number >= TensorProto.BFLOAT16)


def _seeded(bare: ModelProto) -> ModelProto:
    """A copy in which every new session draws the same random numbers."""
    model = ModelProto()
    model.CopyFrom(bare)
    drawing = (
        n
        for n in all_nodes(model.graph.node)
        if KINDS.get(n.op_type) == "random" or (n.op_type == "Dropout" and len(n.input) > 2)
    )
    for seed, node in enumerate(drawing):
        if "seed" not in attributes(node):
            set_attribute(node, "seed", seed if node.op_type == "Dropout" else float(seed))
    return model


def _store_small(model: ModelProto, tensors: Mapping[str, Array]) -> dict[str, Array]:
    """Put the small tensors in the model, and return the others that it reads."""
    used = {name for node in model.graph.node for name in reads(node)} | {v.name for v in model.graph.output}
    large = {}
    for name, value in tensors.items():
        if name in used and value.size > _LARGE and value.dtype.kind in "fiub" and value.dtype.isbuiltin == 1:
            large[name] = value
        elif name in used:
            model.graph.initializer.append(numpy_helper.from_array(value, name))
    return large


def _options(plain: bool = False) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL  # Errors are raised as well.
    options.enable_cpu_mem_arena = False  # An arena outlives its session while any result is kept.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if plain:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


@lru_cache(maxsize=1)
def _quiet() -> ort.RunOptions:
    options = ort.RunOptions()
    options.log_severity_level = _FATAL
    return options


def _open(model: ModelProto, options: ort.SessionOptions) -> ort.InferenceSession:
    return ort.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
    )
