"""Fixing a step's random draws, so that its dropout drops nothing."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from xcheck.tape.training import FixedDraws


class _Fixing(TorchDispatchMode):
    """It works below autograd, so it also reaches the draws inside fused layers and in recomputed ones."""

    def __init__(self, draws: FixedDraws) -> None:
        super().__init__()
        self._draws = draws

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The draw is made all the same, so that the generator moves on as usual.
        result, op = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if op in ("rand", "rand_like", "uniform_"):
            result.fill_(self._draws.uniform)
        elif op in ("bernoulli", "bernoulli_"):
            p = args[1] if len(args) > 1 else 0.5 if op == "bernoulli_" else args[0]
            result.copy_(torch.as_tensor(p > self._draws.bernoulli))
        elif op == "native_dropout" and args[2] is not False:
            source: Tensor = args[0]
            result[0].copy_(source / (1 - args[1]))
            result[1].fill_(True)
        return result


@contextmanager
def fixed(draws: FixedDraws | None, model: object) -> Iterator[None]:
    with ExitStack() as stack:
        if draws and torch.cuda.is_initialized():  # These fused kernels draw their masks out of sight.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            modules = model.modules() if isinstance(model, nn.Module) else ()
            if any(isinstance(module, nn.RNNBase) and module.dropout for module in modules):
                stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
                torch.backends.cudnn.enabled = False
        if draws:
            stack.enter_context(_Fixing(draws))
        yield
