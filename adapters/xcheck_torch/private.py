"""Every use of PyTorch's private API."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch import vmap
from torch.autograd.function import _SingleLevelFunction
from torch.utils._python_dispatch import TorchDispatchMode

from xcheck_torch.tensors import map_leaves, wide_dtype

Intercept: TypeAlias = Callable[[str, Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Takes the sort of call, the class or compiled function that is called, the real call and its arguments."""

COMPILED_CHILD = "_orig_mod"
"""The name under which `torch.compile` keeps the module that it wraps."""


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is None:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


@contextmanager
def intercepting(intercept: Intercept) -> Iterator[None]:
    """Divert the calls that a `TorchFunctionMode` does not see."""

    # Patching the base of `Function` also catches an alias such as `swish = Swish.apply`.
    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return intercept("function", cls, super(_SingleLevelFunction, cls).apply, args, kwargs)

    def scripted(real: Any) -> Any:
        return lambda self, *args, **kwargs: intercept("script", self, real.__get__(self), args, kwargs)

    def batching(sort: str, real: Any) -> Any:
        return lambda *args: intercept(sort, None, real, args, {})

    with ExitStack() as stack:
        stack.enter_context(patched(_SingleLevelFunction, "apply", classmethod(apply)))
        for cls in (torch.ScriptFunction, torch.ScriptMethod):
            stack.enter_context(patched(cls, "__call__", scripted(vars(cls)["__call__"])))
        for sort, name in (("batch", "_add_batch_dim"), ("unbatch", "_remove_batch_dim")):
            stack.enter_context(patched(vmap, name, batching(sort, getattr(vmap, name))))
        yield


def script_state(compiled: Any) -> list[tuple[Callable[[Tensor], None], Tensor]]:
    """The tensors that a TorchScript method can read from its module, each with a way to replace it."""
    if not isinstance(compiled, torch.ScriptMethod):
        return []

    def visit(module: Any) -> Iterator[tuple[Callable[[Tensor], None], Tensor]]:
        for name, tensor in (*torch._C.ParameterDict(module).items(), *torch._C.BufferDict(module).items()):
            yield (lambda value, name=name: module.setattr(name, value)), tensor  # type: ignore[misc]
        for _, child in torch._C.ModuleDict(module).items():
            yield from visit(child)

    return list(visit(compiled.owner))


def is_compiled(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def is_custom_op(function: object) -> bool:
    """Whether this is one of `torch.ops`, other than a single overload of PyTorch's own."""
    is_registered = isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return is_registered and getattr(function, "namespace", None) != "aten"


def unbatched(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """The whole of a tensor inside `vmap`, with an axis in front for each level, and those levels."""
    if not _functorch.is_batchedtensor(tensor):
        return tensor, ()
    axes = [(1, axis) for axis in range(tensor.ndim)]
    while _functorch.is_batchedtensor(tensor):
        axes.insert(_functorch.maybe_get_bdim(tensor), (0, _functorch.maybe_get_level(tensor)))
        tensor = _functorch.get_unwrapped(tensor)
    order = sorted(axes)
    return tensor.permute([axes.index(axis) for axis in order]), tuple(n for own, n in order if not own)


def is_differentiating() -> bool:
    """Inside `torch.func.grad` or its like, where no tensor's value can be read."""
    stack = _functorch.get_interpreter_stack() or ()
    return any(level.key() != _functorch.TransformType.Vmap for level in stack)


class Widening(TorchDispatchMode):
    """Runs code that was not recorded op by op in float64."""

    def __init__(self, unrounded: bool) -> None:
        super().__init__()
        self._unrounded = unrounded

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view:
            return func(*args, **kwargs or {})
        written = int(func._schema.is_mutable)
        return func(
            *args[:written], *map_leaves(args[written:], self._widen), **map_leaves(kwargs or {}, self._widen)
        )

    def _widen(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(wide_dtype(leaf.dtype))
        if isinstance(leaf, torch.dtype) and (self._unrounded or leaf.itemsize >= 4):
            return wide_dtype(leaf)
        return leaf
