"""Calls that are recorded as one node and replayed by running the user's code: custom functions, TorchScript."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from xcheck.tape.data import Kind
from xcheck.tape.live import Mode, Step
from xcheck_torch.calls import Call
from xcheck_torch.private import Widening
from xcheck_torch.tensors import map_leaves, tensors_in


@dataclass(frozen=True)
class Sealed:
    """A call as it is handed to the recorder."""

    op: str
    kind: Kind
    function: Callable[..., Any]
    state: Sequence[tuple[Callable[[Tensor], None], Tensor]] = field(default_factory=list)
    """Tensors that it reads outside Python, each with a way to replace it."""


class Visiting(TorchFunctionMode):
    """Passes each argument of every op through `visit`."""

    def __init__(self, visit: Callable[[Any], Any]) -> None:
        super().__init__()
        self._visit = visit

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*map_leaves(args, self._visit), **map_leaves(kwargs or {}, self._visit))


def rerunning(sealed: Sealed, call: Call, captured: Sequence[Tensor], written: Sequence[int]) -> Step:
    """The step's inputs are the call's operands, then the tensors that it reads without being given them."""

    def step(inputs: Sequence[Tensor], mode: Mode) -> list[Tensor]:
        # On other values, the code might write to an operand that it left alone when it was recorded.
        operands = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
        stand_ins = dict(zip(map(id, captured), operands[len(operands) - len(captured) :], strict=True))
        with ExitStack() as stack:
            stack.enter_context(torch.jit.optimized_execution(False))
            for assign, tensor in sealed.state:
                stack.callback(assign, tensor)
                assign(
                    stand_ins[id(tensor)]
                    if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)
                    else stand_ins[id(tensor)].detach()
                )
            if mode.wide:
                stack.enter_context(Widening(mode.unrounded))
            if captured and not sealed.state:
                stack.enter_context(Visiting(lambda leaf: stand_ins.get(id(leaf), leaf)))
            results = tensors_in(call(operands, mode.wide))
        return results + [operands[at] for at in written if not any(operands[at] is r for r in results)]

    return step
