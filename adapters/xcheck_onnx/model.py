"""A model as a graph without its tensors, and those tensors as arrays, so that each is held once."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from weakref import WeakValueDictionary

import ml_dtypes
import numpy as np
import onnx
from onnx import ModelProto, NodeProto, helper, inliner, numpy_helper

from xcheck.errors import XcheckError
from xcheck.tape.data import Array, Weight
from xcheck_onnx.catalogue import GATES, KINDS, NOT_LEARNED, SETTINGS, is_weight_operand
from xcheck_onnx.nodes import module_of, reads, unlearned

_MASK = 1e8  # No learned value is this large.
_LOADED: WeakValueDictionary[tuple[object, ...], Array] = WeakValueDictionary()
_PARTS = ("weight", "bias", "running_mean", "running_var")
_FOLDED = re.compile(r"val_\d+")  # How PyTorch's exporter names what is no parameter of the model.
_IN_MODULE = re.compile(r"\w+(\.\w+)+")  # Tells a parameter of one number from the constants of formulas.


def is_narrow(dtype: np.dtype[np.generic]) -> bool:
    return dtype.itemsize < 4 and "float" in dtype.name


def widened(array: Array) -> Array:
    return array.astype(np.float32) if is_narrow(array.dtype) else array


def narrow_dtype(name: str) -> np.dtype[np.generic]:
    return np.dtype(getattr(ml_dtypes, name, name))


def _read(tensor: onnx.TensorProto) -> Array:
    """Models that are compared often have the same weights; they then share the memory."""
    array: Array = numpy_helper.to_array(tensor)
    known = _LOADED.setdefault((tensor.name, array.shape, array.dtype), array)
    return known if known is array or known.tobytes() == array.tobytes() else array


def _is_uniform(array: Array) -> bool:
    return bool((array == array.flat[:1]).all())


def _is_default(name: str, op: str, operand: int) -> bool:
    """Whether exporters fill this operand in for a layer that has no such weight."""
    kind = KINDS.get(op)
    return (kind == "rnn" and operand in (5, 6)) or (kind == "norm" and bool(_FOLDED.fullmatch(name)))


class Model:
    def __init__(self, proto: ModelProto) -> None:
        if not proto.graph.output:
            raise XcheckError("the ONNX model has no outputs")
        self.tensors: dict[str, Array] = {t.name: _read(t) for t in proto.graph.initializer}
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
        uses, fixed = self._uses(), unlearned(self.bare.graph)
        weights = {}
        for name, stored in self.tensors.items():
            value, used = widened(stored), uses[name]
            has_role = any(is_weight_operand(op, at) for op, at in used)
            is_setting = any(at in SETTINGS.get(op, ()) for op, at in used)
            is_constant = is_setting or (value.size == 1 and not _IN_MODULE.fullmatch(name))
            if value.dtype.kind != "f" or not value.size or (is_constant and not has_role):
                continue
            if used and all(_is_default(name, op, at) for op, at in used) and _is_uniform(value):
                continue
            is_fixed = name in fixed or (bool(used) and all(at in NOT_LEARNED.get(op, ()) for op, at in used))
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
        owners: dict[str, dict[str, list[tuple[NodeProto, int]]]] = defaultdict(lambda: defaultdict(list))
        for node in self.bare.graph.node:
            for at, name in enumerate(node.input):
                if name not in self.tensors or _FOLDED.fullmatch(name) or not (module := module_of(node)):
                    continue
                if node.op_type in ("Add", "Mul"):
                    owners[name][f"{module}.{'bias' if node.op_type == 'Add' else 'weight'}"].append(
                        (node, at)
                    )
                elif at and KINDS.get(node.op_type) != "rnn" and is_weight_operand(node.op_type, at):
                    owners[name][f"{module}.{_PARTS[at - 1]}"].append((node, at))
        for name, users in owners.items():
            if len(users) > 1 and _is_uniform(self.tensors[name]):
                keeper = name if name in users else next(iter(users))
                for own in (own for own in users if own != keeper):
                    free = own if own not in self.tensors else f"{own}@{users[own][0][0].name}"
                    self.tensors[free] = self.tensors[name]
                    for node, at in users[own]:
                        node.input[at] = free

    def _set_nodes(self, nodes: list[NodeProto]) -> None:
        graph = helper.make_graph(nodes, "", [], [])
        self.bare.graph.ClearField("node")
        self.bare.graph.node.extend(graph.node)
