"""A model as a graph without its tensors, and those tensors as arrays, so that each is held once."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import ml_dtypes
import numpy as np
import onnx
from onnx import ModelProto, NodeProto, helper, inliner, numpy_helper

from xcheck.errors import XcheckError
from xcheck.tape.data import Array, Weight
from xcheck_onnx.catalogue import GATES, KINDS, NOT_LEARNED, SETTINGS, is_weight_operand
from xcheck_onnx.nodes import module_of, reads

_MASK = 1e8  # No learned value is this large.
_PARTS = {"BatchNormalization": ("weight", "bias", "running_mean", "running_var")}


def is_narrow(dtype: np.dtype[np.generic]) -> bool:
    return dtype.itemsize < 4 and "float" in dtype.name


def widened(array: Array) -> Array:
    return array.astype(np.float32) if is_narrow(array.dtype) else array


def narrow_dtype(name: str) -> np.dtype[np.generic]:
    return np.dtype(getattr(ml_dtypes, name, name))


class Model:
    def __init__(self, proto: ModelProto) -> None:
        if not proto.graph.output:
            raise XcheckError("the ONNX model has no outputs")
        self.tensors: dict[str, Array] = {t.name: numpy_helper.to_array(t) for t in proto.graph.initializer}
        fields = {field.name: value for field, value in proto.graph.ListFields()}
        fields["input"] = [value for value in proto.graph.input if value.name not in self.tensors]
        fields.pop("initializer", None)
        self.bare = ModelProto(
            **{field.name: value for field, value in proto.ListFields()}
            | {"graph": onnx.GraphProto(**fields)}
        )
        self.bare.ir_version = max(proto.ir_version, 4)  # Older ones list initializers among the inputs.
        if self.bare.functions:
            self.bare = inliner.inline_local_functions(self.bare)
        self._sort()
        self._undo_identities()
        self._undo_sharing()
        for array in self.tensors.values():
            array.flags.writeable = False

    def weights(self) -> dict[str, Weight]:
        uses = self._uses()
        weights = {}
        for name, stored in self.tensors.items():
            value, used = widened(stored), uses[name]
            has_role = any(is_weight_operand(op, at) for op, at in used)
            is_setting = any(at in SETTINGS.get(op, ()) for op, at in used)
            if (
                value.dtype.kind != "f"
                or not value.size
                or not (has_role or (value.size > 1 and not is_setting))
            ):
                continue
            is_fixed = bool(used) and all(at in NOT_LEARNED.get(op, ()) for op, at in used)
            is_mask = not has_role and bool((np.abs(value) >= _MASK).any())
            gates = next((GATES[op] for op, at in used if op in GATES and is_weight_operand(op, at)), "")
            weights[name] = Weight(value, not (is_fixed or is_mask), False, gates)
        return weights

    def tensors_with(self, weights: Mapping[str, Array]) -> dict[str, Array]:
        for name, value in weights.items():
            if name not in self.tensors:
                raise XcheckError(f"the ONNX model has no weight named {name!r}")
            if value.shape != (shape := self.tensors[name].shape):
                raise XcheckError(f"the ONNX weight {name!r} has shape {shape}, not {value.shape}")
        return self.tensors | {n: np.array(v, self.tensors[n].dtype, order="C") for n, v in weights.items()}

    def channels_first(self) -> bool | None:
        """Follows the image inputs to the first op that tells."""
        images = {v.name for v in self.bare.graph.input if len(v.type.tensor_type.shape.dim) in (4, 5)}
        for node in self.bare.graph.node:
            kind = KINDS.get(node.op_type, "other")
            if images.isdisjoint(node.input) or node.op_type == "Shape":
                continue
            if kind in ("conv", "pool") or node.op_type.startswith(
                ("BatchNorm", "InstanceNorm", "GroupNorm")
            ):
                return True
            if node.op_type == "Transpose":
                if any(list(a.ints) in ([0, 3, 1, 2], [0, 4, 1, 2, 3]) for a in node.attribute):
                    return False
            elif kind not in ("move", "matmul", "attention") or node.op_type in (
                "Identity",
                "Concat",
                "Slice",
            ):
                images.update(node.output)
        return None

    def _uses(self) -> dict[str, set[tuple[str, int]]]:
        """The ops and operand positions that each name reaches, through moves and casts."""
        uses: dict[str, set[tuple[str, int]]] = defaultdict(set)
        for node in reversed(self.bare.graph.node):
            moves = KINDS.get(node.op_type) in ("move", "cast")
            for at, name in enumerate(node.input):
                if moves and (at == 0 or node.op_type == "Concat"):
                    uses[name].update(*[uses[output] for output in node.output])
                else:
                    uses[name].add((node.op_type, at))
        return uses

    def _sort(self) -> None:
        """ONNX Runtime accepts nodes in any order, so graphs that were edited by hand have them so."""
        nodes = list(self.bare.graph.node)
        missing = {name for node in nodes for name in node.output}
        ordered: list[NodeProto] = []
        while nodes:
            waiting = []
            for node in nodes:
                if missing.isdisjoint(reads(node)):
                    ordered.append(node)
                    missing.difference_update(node.output)
                else:
                    waiting.append(node)
            if len(waiting) == len(nodes):
                raise XcheckError(f"the ONNX graph has a cycle that reaches the node {nodes[0].name!r}")
            nodes = waiting
        self._set_nodes(ordered)

    def _undo_identities(self) -> None:
        """Exporters store equal weights once, and make the others with `Identity` nodes."""
        readers = Counter(name for node in self.bare.graph.node for name in reads(node))
        kept = []
        for node in self.bare.graph.node:
            source = next(iter(node.input), "")
            if node.op_type == "Identity" and source in self.tensors and readers[source] > 1:
                self.tensors[node.output[0]] = self.tensors[source]
            else:
                kept.append(node)
        self._set_nodes(kept)

    def _undo_sharing(self) -> None:
        """PyTorch's exporter merges fresh weights, such as all zero biases, even across roles."""
        owners: dict[str, dict[tuple[str, int], str]] = defaultdict(dict)
        for node in self.bare.graph.node:
            for at, name in enumerate(node.input):
                value = self.tensors.get(name)
                if value is None or value.ndim != 1 or not is_weight_operand(node.op_type, at):
                    continue
                if (value == value[:1]).all() and (module := module_of(node)):
                    part = _PARTS.get(node.op_type, ("weight", "bias"))[at - 1]
                    own = f"{module}.{part}" if owners[name] else name
                    own = own if self.tensors.get(own, value) is value else f"{own}@{node.name}"
                    node.input[at] = owners[name].setdefault((module, at), own)
                    self.tensors[node.input[at]] = value

    def _set_nodes(self, nodes: list[NodeProto]) -> None:
        graph = helper.make_graph(nodes, "", [], [])
        self.bare.graph.ClearField("node")
        self.bare.graph.node.extend(graph.node)
