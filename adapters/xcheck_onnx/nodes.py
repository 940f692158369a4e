"""Reading a node: its attributes, what its subgraphs capture, and where it comes from."""

import ast
import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from xcheck.tape.data import Array
from xcheck.tape.frames import users_lines

_SMALL = 16
# ONNX Runtime also has this op in opsets older than the standard's.
_UNLISTED: dict[str, dict[str, Any]] = {"LayerNormalization": {"axis": -1, "epsilon": 1e-5}}


def is_standard(node: NodeProto) -> bool:
    return node.domain in ("", "ai.onnx")


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def all_nodes(nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def reads(node: NodeProto) -> list[str]:
    """The node's inputs, then the names that its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        local = {value.name for value in (*graph.input, *graph.initializer)}
        local.update(name for inner in graph.node for name in inner.output)
        used = [*(name for inner in graph.node for name in reads(inner)), *(v.name for v in graph.output)]
        names += [name for name in dict.fromkeys(used) if name not in local and name not in names]
    return names


def attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: _value(attribute) for attribute in node.attribute}


def set_attribute(node: NodeProto, name: str, value: Any) -> None:
    others = [attribute for attribute in node.attribute if attribute.name != name]
    del node.attribute[:]
    node.attribute.extend([*others, helper.make_attribute(name, value)])


def _value(attribute: onnx.AttributeProto) -> Any:
    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(convert, value))
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return convert(helper.get_attribute_value(attribute))


@cache
def _schema(op: str, domain: str, version: int) -> tuple[list[str], dict[str, Any]]:
    """The names of an op's inputs, and its defaults and version."""
    if not onnx.defs.has(op, version, domain):
        return [], _UNLISTED.get(op, {}) | {"domain": domain, "opset": version}
    schema = onnx.defs.get_schema(op, version, domain)
    defaults = {n: _value(a.default_value) for n, a in schema.attributes.items() if a.default_value.type}
    return [parameter.name for parameter in schema.inputs], defaults | {"opset": schema.since_version}


def arguments(
    node: NodeProto, version: int, constants: Sequence[Array | None]
) -> tuple[dict[str, Any], bool]:
    """Attributes and small constant inputs as plain data, and whether the attributes are all there."""
    names, defaults = _schema(node.op_type, "" if is_standard(node) else node.domain, version)
    args = defaults | attributes(node)
    for name, value in args.items():
        if isinstance(value, TensorProto) and np.prod(value.dims) <= _SMALL:
            args[name] = (numpy_helper.to_array(value).tolist(), TensorProto.DataType.Name(value.data_type))
    whole = {name: value for name, value in args.items() if not hasattr(value, "SerializeToString")}
    for name, value in zip(names[1:], constants[1:], strict=False):
        if value is not None and value.size <= _SMALL and value.ndim <= 1:
            whole.setdefault(name, value.tolist())
    if "" in node.input:
        whole["omitted"] = [at for at, name in enumerate(node.input) if not name]
    return {name: _plain(value) for name, value in whole.items()} | {
        "name": node.name
    }, whole.keys() >= args.keys()


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    # A stored 1e-5 reads 9.999999747e-06; the shortest digits give back what the user wrote.
    is_single = isinstance(value, float) and abs(value) < 3.5e38 and float(np.float32(value)) == value
    return float(str(np.float32(value))) if is_single else value


def module_of(node: NodeProto) -> str:
    """The module's path, as PyTorch's exporter notes it."""
    scopes = _notes(node).get("pkg.torch.onnx.name_scopes", "[]")
    try:
        return str(ast.literal_eval(scopes)[-2])
    except (ValueError, SyntaxError, LookupError, TypeError):
        return ""


def unlearned(graph: GraphProto) -> set[str]:
    """The tensors that PyTorch's exporter notes as buffers, or as folded from no parameter."""
    signature = _notes(graph).get("pkg.torch.export.ExportedProgram.graph_signature", "")
    parameters = set(re.findall(r"PARAMETER target='(.+?)'", signature))
    names = set()
    for value in graph.value_info if signature else ():
        notes = _notes(value)
        sources = re.findall(r"'(.+?)'", notes.get("pkg.onnxscript.optimizer.folded_from", ""))
        kind = notes.get("pkg.torch.export.graph_signature.InputSpec.kind")
        if kind in ("BUFFER", "CONSTANT_TENSOR") or (sources and parameters.isdisjoint(sources)):
            names.add(value.name)
    return names


def _notes(owner: NodeProto | GraphProto | ValueInfoProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in owner.metadata_props}


def path_of(node: NodeProto) -> str:
    if module := module_of(node):
        return module
    name: str = node.name or next(iter(node.output), "")
    scopes: list[str] = []
    for scope in filter(None, name.split("/")[:-1]):
        # The TorchScript exporter writes `layer1.0.conv` as `/layer1/layer1.0/conv/Conv`.
        if scopes and scope.startswith(f"{scopes[-1]}."):
            scopes.pop()
        scopes.append(scope)
    return ".".join(scopes) or name.strip("/")


def lines_of(node: NodeProto) -> tuple[str, ...]:
    notes = _notes(node)
    if "xcheck.line" in notes:
        return (notes["xcheck.line"],)
    frames = re.findall(r'File "(.+?)", line (\d+)', notes.get("pkg.torch.onnx.stack_trace", ""))[::-1]
    frames = frames or re.findall(r"^(.+\.py)\((\d+)\): ", node.doc_string, re.MULTILINE)
    return users_lines((file, int(line)) for file, line in frames if not file.startswith("<"))
