"""Flax's kinds of model. The rest of a side works without Flax."""

import copy
import inspect
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self
from unittest.mock import patch

import flax
import jax
import msgpack
import numpy as np
from flax import linen, nnx, serialization

from xcheck.errors import XcheckError
from xcheck.tape.data import Tape
from xcheck.tape.frames import call_users
from xcheck.tape.protocol import EXPORT_MARK, Exported, Inputs
from xcheck_jax import compat
from xcheck_jax.borrowing import UPDATE_FROM_SAVED, borrowing, merged, modules_of
from xcheck_jax.locating import Locator, is_training, with_paths
from xcheck_jax.models import Function, Keys, Model, PathOf, copied, keyed
from xcheck_jax.precision import Dtypes, narrow_name
from xcheck_jax.replay import on_tape

_GATES = {nnx.GRUCell: "rzn", nnx.OptimizedLSTMCell: "ifgo"}
_IMPORTS = "from pathlib import Path\n\nimport jax\nfrom flax import {}serialization\n\n"
_linen_dtypes = compat.make_user_context()


class _WithFlax(Model):
    versions = f"{jax.__version__} (flax {flax.__version__})"

    @contextmanager
    def calling(self) -> Iterator[PathOf]:
        locator = Locator()
        with super().calling(), borrowing(), locator.locating(self.nnx_classes):
            yield locator.path_of


class _Function(_WithFlax, Function):
    """It may call Flax modules that it closes over."""


class Trainable(_WithFlax):
    own: Sequence[Any] = ()
    """The variables of the user's NNX model."""

    def copy(self, arrays: Mapping[str, Any], *, located: bool) -> Any:
        """What the user gave, with these weights, and sharing no buffer with it."""
        return self._around(copied(self._state(arrays)), located)

    def _exported(self, code: str, state: Any) -> Exported:
        loaded = keyed(state)
        return Exported(code, {name: on_tape(loaded[keys]) for name, keys in self.keys.items()})

    @abstractmethod
    def _around(self, state: Any, located: bool) -> Any: ...

    @abstractmethod
    def state_of(self, copy: Any) -> Any: ...

    @abstractmethod
    def store(self, copy: Any, state: Any) -> None: ...


class Nnx(Trainable):
    def __init__(self, module: Any, method: str = "__call__") -> None:
        if not callable(getattr(module, method, None)):
            raise XcheckError(
                f"{type(module).__name__} has no `__call__`\nhelp: give one of its methods instead"
            )
        self._method = method
        state = nnx.state(module)
        super().__init__(state)
        self._take_structure(module)
        modules = {tuple(map(str, path)): child for path, child in modules_of(module)}
        self.training = any(map(is_training, modules.values()))
        self._cells = {
            at: order for at, m in modules.items() for cell, order in _GATES.items() if isinstance(m, cell)
        }
        self.layer_dtypes = [
            narrow_name(m.dtype) for m in modules.values() if {"kernel", "dtype"} <= vars(m).keys()
        ]
        self.own = [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Variable)]
        self._parameters = set(keyed(state.filter(nnx.Param)))

    def _take_structure(self, module: Any) -> None:
        located, classes = with_paths(module)
        self._graph, self._located_graph = nnx.graphdef(module), nnx.graphdef(located)
        self.nnx_classes = frozenset(classes)

    def cast(self, dtypes: Dtypes) -> Self:
        model = super().cast(dtypes)
        module = merged(self._graph, self._state({}))
        for _, layer in modules_of(module):
            for name, dtype in dtypes.settings(vars(layer)).items():
                setattr(layer, name, dtype)
        model._take_structure(module)
        return model

    def _is_parameter(self, keys: Keys) -> bool:
        return keys in self._parameters

    def _gates(self, keys: Keys) -> str:
        return self._cells.get(keys[:-2], "") if keys[-2:-1] in (("dense_i",), ("dense_h",)) else ""

    def _around(self, state: Any, located: bool) -> Any:
        module = merged(self._located_graph if located else self._graph, state)
        return module if self._method == "__call__" else getattr(module, self._method)

    def state_of(self, copy: Any) -> Any:
        return nnx.state(copy.__self__ if inspect.ismethod(copy) else copy)

    def store(self, copy: Any, state: Any) -> None:
        nnx.update(copy.__self__ if inspect.ismethod(copy) else copy, state)

    def call(self, arrays: Mapping[str, Any], inputs: Inputs, *, located: bool) -> Any:
        return call_users(self._around(self._state(arrays), located), *inputs.args, **inputs.kwargs)

    def export(self, arrays: Mapping[str, Any], path: Path) -> Exported:
        nested = nnx.traversals.unflatten_mapping({self.keys[name]: a for name, a in arrays.items()})
        _save(nested, path)
        read = f"saved = serialization.msgpack_restore(Path({str(path)!r}).read_bytes())\n"
        code, model = (
            _IMPORTS.format("nnx, ") + read + UPDATE_FROM_SAVED,
            merged(self._graph, self._state({})),
        )
        exec(code, {"model": model})
        return self._exported(code, nnx.state(model))


class Linen(Trainable):
    _VARIABLES = "variables"

    def __init__(self, module: Any, variables: Mapping[str, Any]) -> None:
        self._module = module
        self._collections = set(variables)
        super().__init__(variables)
        # Most layers exist only during a call, so the first recording improves on this.
        self.layer_dtypes = [narrow_name(getattr(module, "dtype", None))]

    def note(self, tape: Tape) -> None:
        products = (node for node in tape.nodes if node.kind in ("matmul", "conv"))
        self.layer_dtypes = [tape.narrow.get(node.inputs[0]) for node in products] or self.layer_dtypes

    @contextmanager
    def configured(self) -> Iterator[None]:
        if (dtypes := self.dtypes) is None:
            yield
            return
        post_init = linen.Module.__post_init__

        def constructed(layer: Any) -> None:
            for name, dtype in dtypes.settings(vars(layer)).items():
                object.__setattr__(layer, name, dtype)
            post_init(layer)

        # The context keeps these traces apart from the user's own.
        with patch.object(linen.Module, "__post_init__", constructed), _linen_dtypes(dtypes):
            yield

    def _name(self, keys: Keys) -> str:
        return ".".join(keys[1:] if keys[0] == "params" else keys)

    def _is_parameter(self, keys: Keys) -> bool:
        return keys[0] == "params" or "params" not in self._collections

    def _around(self, state: Any, located: bool) -> Any:
        return self._module, state

    def state_of(self, copy: Any) -> Any:
        return copy[1]

    def store(self, copy: Any, state: Any) -> None:
        if isinstance(copy[1], dict):  # A step cannot write to a frozen one either, so it keeps its own.
            copy[1].update(state)

    def call(self, arrays: Mapping[str, Any], inputs: Inputs, *, located: bool) -> Any:
        # Training mode needs a key and statistics that it may update. Inference ignores both.
        key = jax.random.wrap_key_data(np.zeros(2, np.uint32), impl="threefry2x32")
        kwargs = {"rngs": key, "mutable": ["batch_stats"], **inputs.kwargs}
        result = call_users(self._module.apply, self._state(arrays), *inputs.args, **kwargs)
        return result if "mutable" in inputs.kwargs else result[0]

    def export(self, arrays: Mapping[str, Any], path: Path) -> Exported:
        _save(self._state(arrays), path)
        read = f"serialization.from_bytes({self._VARIABLES}, Path({str(path)!r}).read_bytes())"
        code = _IMPORTS.format("") + f"{self._VARIABLES} = jax.device_put({read})\n"
        scope = {"variables": self._state({}), "model": SimpleNamespace(params=self._state({}))}
        exec(code, scope)
        return self._exported(code, eval(self._VARIABLES, scope))


class Pretrained(Linen):
    """Hugging Face's wrapper of a linen module and its `params`, which may or may not name collections."""

    _VARIABLES = "model.params"

    def _around(self, state: Any, located: bool) -> Any:
        wrapper = copy.copy(self._module)
        wrapper.params = state
        return wrapper

    def state_of(self, copy: Any) -> Any:
        return copy.params

    def store(self, copy: Any, state: Any) -> None:
        copy.params = state

    def call(self, arrays: Mapping[str, Any], inputs: Inputs, *, located: bool) -> Any:
        return call_users(self._module, *inputs.args, params=self._state(arrays), **inputs.kwargs)


def _save(tree: Any, path: Path) -> None:
    """The mark goes under a key that comes again; of two entries with one key, the later counts."""
    state, packer = serialization.to_state_dict(tree), msgpack.Packer()
    if not state:
        raise XcheckError("the Flax model has no weights to export")
    entries = serialization.msgpack_serialize(state).removeprefix(packer.pack_map_header(len(state)))
    mark = packer.pack(next(iter(state))) + packer.pack(EXPORT_MARK)
    path.write_bytes(packer.pack_map_header(len(state) + 1) + mark + entries)


def _is_pretrained(model: Any) -> bool:
    if not (isinstance(getattr(model, "module", None), linen.Module) and hasattr(model, "params")):
        return False
    return callable(model) and "params" in inspect.signature(model).parameters


def _is_pair(model: Any) -> bool:
    return isinstance(model, tuple | list) and len(model) == 2 and isinstance(model[0], linen.Module)


def owns(model: object) -> bool:
    owner = model.__self__ if inspect.ismethod(model) else model
    return isinstance(owner, nnx.Module | linen.Module) or _is_pair(model) or _is_pretrained(model)


def model_of(model: Any) -> Model:
    if isinstance(model, nnx.Module):
        return Nnx(model)
    if inspect.ismethod(model) and isinstance(model.__self__, nnx.Module):
        return Nnx(model.__self__, model.__name__)
    if isinstance(model, linen.Module):
        if model.scope is None:
            raise XcheckError("a linen module holds no weights\nhelp: give `(module, variables)`")
        return Linen(*model.unbind())
    if _is_pair(model):
        module, variables = model
        if not isinstance(variables, Mapping):
            raise XcheckError(
                f"a linen module's variables are a dict, not {type(variables).__name__}\n"
                "help: give `(module, variables)`, with what `module.init` returns"
            )
        return Linen(module, variables)
    if _is_pretrained(model):
        return Pretrained(model, model.params)
    return _Function(model)
