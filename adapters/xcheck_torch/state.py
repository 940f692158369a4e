"""The modules and weights behind a model, and lending them to a call that leaves no trace."""

import dis
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from xcheck.errors import XcheckError
from xcheck.tape.data import Array, Weight
from xcheck.tape.frames import is_users
from xcheck_torch.private import COMPILED_CHILD, is_compiled
from xcheck_torch.snapshots import is_noted, kept
from xcheck_torch.tensors import to_array, to_tensor

_GATES = (((nn.LSTM, nn.LSTMCell), "ifgo"), ((nn.GRU, nn.GRUCell), "rzn"))


class State:
    """A function's state is whatever modules and parameters it refers to."""

    def __init__(self, model: object) -> None:
        held: dict[int, tuple[str, Any]] = {}
        _search(model, "", held)
        self._held = [value for _, value in held.values()]
        roots = [(n, v) for n, v in held.values() if isinstance(v, nn.Module | nn.Parameter)]
        if len(roots) == 1 and isinstance(roots[0][1], nn.Module):
            self.root = roots[0][1]
        else:
            self.root = nn.ModuleDict()
            for name, value in roots:
                while not name or hasattr(self.root, name):
                    name += "_"
                setattr(self.root, name, value)
        if any(map(nn.parameter.is_lazy, self.root.parameters())):
            raise XcheckError("the model has lazy layers without weights\nhelp: call it once to create them")

    def paths(self) -> dict[int, str]:
        return {id(module): _uncompiled(name) for name, module in self.root.named_modules()}

    def entrances(self) -> set[CodeType]:
        """The code of each `forward`, and of the function that the model is."""
        functions = [*self._held[:1], type(self._held[0]).__call__]
        functions += [
            vars(cls).get("forward") for module in self.root.modules() for cls in type(module).mro()
        ]
        codes = (getattr(f, "__code__", None) for f in functions if isinstance(f, FunctionType | MethodType))
        return {code for code in codes if code and is_users(code.co_filename)}

    def tensors(self) -> dict[str, Tensor]:
        named = (*self.root.named_parameters(), *self.root.named_buffers())
        unique = {
            id(tensor): (name, tensor)
            for name, tensor in reversed(named)
            if tensor.is_floating_point() or tensor.is_complex()
        }
        return {
            _uncompiled(name): tensor for name, tensor in named if unique.get(id(tensor), ("",))[0] == name
        }

    def weights(self) -> dict[str, Weight]:
        parameters = set(map(id, self.root.parameters()))
        gates = {
            id(tensor): order
            for module in self.root.modules()
            for layers, order in _GATES
            if isinstance(module, layers)
            for name, tensor in module.named_parameters(recurse=False)
            if "_ih" in name or "_hh" in name
        }
        weights = {}
        for name, tensor in self.tensors().items():
            learned = id(tensor) in parameters
            value = to_array(tensor, copy=not learned)
            value.flags.writeable = False
            weights[name] = Weight(
                value, learned, learned and tensor.requires_grad, gates.get(id(tensor), "")
            )
        return weights

    @contextmanager
    def lent(
        self, weights: Mapping[str, Array], stored: Callable[[torch.dtype], torch.dtype]
    ) -> Iterator[None]:
        """Give every tensor a scratch copy of its memory, holding `weights`; then put everything back.

        The tensors stay the same objects, so ties, closures, compiled code and optimizers are not disturbed.
        `stored` gives the dtype of a weight's copy.
        """
        owned, cast = self.owned(), set(map(id, self.tensors().values()))
        with kept(owned):
            for value in owned:
                if isinstance(value, Tensor):
                    dtype = stored(value.dtype) if id(value) in cast else value.dtype
                    value.grad, value.data = None, value.data.to(dtype, copy=True)
            self.write(weights)
            yield

    def write(self, weights: Mapping[str, Array]) -> None:
        """Only while the tensors are lent."""
        tensors = self.tensors() if weights else {}
        for name, value in weights.items():
            if name not in tensors:
                raise XcheckError(f"the PyTorch model has no weight named {name!r}")
            if value.shape != (shape := tuple(tensors[name].shape)):
                raise XcheckError(f"the PyTorch weight {name!r} has shape {shape}, not {value.shape}")
            tensors[name].data.copy_(to_tensor(value))

    def owned(self) -> list[Any]:
        """Each object that a call of the model may change."""
        # The containers that a function refers to are left alone: they may be a library's registries.
        owned = [value for value in self._held if not isinstance(value, list | dict)]
        modules, visited = [self.root], {id(self.root)}
        for module in modules:
            values = list(vars(module).values())
            lists = (
                v.values() if isinstance(v, dict) else v for v in values if isinstance(v, list | tuple | dict)
            )
            values += [item for items in lists for item in items]
            owned += [module, vars(module), *values]
            # This also finds the layers in a plain list, which `modules()` misses.
            children = {id(value): value for value in values if isinstance(value, nn.Module)}
            modules += [child for key, child in children.items() if key not in visited]
            visited.update(children)
        owned += [*self.root.parameters(), *self.root.buffers()]  # TorchScript keeps its own out of sight.
        owned = [value for value in owned if is_noted(value)]
        owned += [vars(value) for value in owned if isinstance(value, Tensor)]
        return list({id(value): value for value in owned}.values())


def _uncompiled(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != COMPILED_CHILD)


def _search(value: Any, name: str, found: dict[int, tuple[str, Any]]) -> None:
    """Collect what the user's code can reach from `value`, short of the insides of modules."""
    if id(value) in found or isinstance(value, str | int | float | type):
        return
    found[id(value)] = (name, value)
    children: Mapping[Any, Any] = {}
    if isinstance(value, nn.Module | Tensor):
        return
    if isinstance(value, MethodType):
        children = {"model": value.__self__}
    elif isinstance(value, partial):
        children = {"function": value.func, "args": value.args, **value.keywords}
    elif isinstance(value, FunctionType):
        children = _referents(value)
    elif isinstance(value, dict):
        children = {f"{name}_{key}": child for key, child in value.items()}
    elif isinstance(value, list | tuple):
        children = {f"{name}_{key}": child for key, child in enumerate(value)}
    elif any(
        isinstance(f, FunctionType) and is_users(f.__code__.co_filename) for f in vars(type(value)).values()
    ):
        children = getattr(value, "__dict__", {})
    for key, child in children.items():
        _search(child, key.replace(".", "_"), found)


def _referents(function: FunctionType) -> dict[str, Any]:
    code = function.__code__
    if is_compiled(function) or not is_users(code.co_filename):
        return {"function": getattr(function, "__wrapped__", None)}
    referents = {name: function.__globals__.get(name) for name in _global_names(code)}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            referents[name] = cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
    defaults = zip(
        reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False
    )
    return referents | dict(defaults) | (function.__kwdefaults__ or {})


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)
