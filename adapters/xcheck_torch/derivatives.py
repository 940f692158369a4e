"""Recording what a model does with autograd itself: a derivative that it takes, and a hook on a tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from xcheck.tape.live import Mode
from xcheck_torch.ledger import Ledger
from xcheck_torch.places import Place
from xcheck_torch.tensors import tensors_in


def record_hook(ledger: Ledger, tensor: Tensor, hook: Callable[[Tensor], Any], place: Place) -> None:
    """The ops that read the tensor from now on pass their gradient through the hook."""

    def step(inputs: Sequence[Tensor], mode: Mode) -> list[Tensor]:
        result = inputs[0].clone()
        if result.requires_grad:
            result.register_hook(hook)
        return [result]

    source = ledger.read(tensor, place)
    number = ledger.number(tensor, ledger.recording.values[source])
    ledger.add("register_hook", "other", [source], [number], step, place)
    ledger.bind(tensor, number, place, [tensor])


def record_derivative(
    ledger: Ledger, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], place: Place, grad: bool
) -> Any:
    """`autograd.grad(outputs, inputs)` as one node, which runs the ops between the two again."""
    results = func(*args, **kwargs)
    groups = args[0], args[1], kwargs.get("grad_outputs")
    ends, starts, seeds = ([ledger.read(t, place) for t in tensors_in(group)] for group in groups)
    recording, reached, between = ledger.recording, set(starts), []
    for node, replay in zip(recording.nodes, recording.steps, strict=True):
        if not reached.isdisjoint(node.inputs) and set(starts).isdisjoint(node.outputs):
            reached.update(node.outputs)
            between.append((node, replay))
    needed = set(ends)
    for node, replay in reversed(between.copy()):
        if needed.isdisjoint(node.outputs):
            between.remove((node, replay))
        else:
            needed.update(node.inputs)
    # The outputs are inputs too, so that the layers before them count as used.
    operands = list(dict.fromkeys([*starts, *seeds, *sorted(needed - reached), *ends]))
    found = [at for at, result in enumerate(results) if result is not None]
    keeps_graph = bool(kwargs.get("create_graph"))

    def step(inputs: Sequence[Tensor], mode: Mode) -> list[Tensor]:
        known = dict(zip(operands, inputs, strict=True))
        with torch.enable_grad():
            at = [
                known[t].clone() if known[t].requires_grad else known[t].detach().requires_grad_()
                for t in starts
            ]
            known |= zip(starts, at, strict=True)
            for node, replay in between:
                known |= zip(node.outputs, replay([known[t] for t in node.inputs], mode), strict=True)
            weights = [known[seed] for seed in seeds] or [1] * len(ends)
            total = sum((known[end] * weight).sum() for end, weight in zip(ends, weights, strict=True))
            slopes = torch.autograd.grad(total, at, None, True, keeps_graph, materialize_grads=True)
        return [slopes[index] if torch.is_grad_enabled() else slopes[index].detach() for index in found]

    numbers = [ledger.number(results[index]) for index in found]
    ledger.add("grad", "other", operands, numbers, step, place, {"create_graph": keeps_graph})
    for index, number in zip(found, numbers, strict=True):
        ledger.bind(results[index], number, place).mark(results[index], place, grad)
    return results
