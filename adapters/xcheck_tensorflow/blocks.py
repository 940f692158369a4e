"""Steps for nodes that stand for many ops: custom gradients, and graphs that cannot be opened."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import tensorflow as tf

from xcheck.tape.data import Node
from xcheck.tape.live import Mode, Step
from xcheck_tensorflow.internals import call_graph, set_gradient, without_gradients
from xcheck_tensorflow.steps import in_own_dtypes

Program: TypeAlias = Sequence[tuple[Node, Step]]


def free_tensors(program: Program, results: Iterable[int], given: Iterable[int]) -> tuple[int, ...]:
    """The tensors that a program and its results need from outside, apart from those `given`."""
    made = {*given, *(tensor for node, _ in program for tensor in node.outputs)}
    read = [*(tensor for node, _ in program for tensor in node.inputs), *results]
    return tuple(dict.fromkeys(tensor for tensor in read if tensor not in made))


def _evaluate(program: Program, known: dict[int, Any], mode: Mode) -> dict[int, Any]:
    for node, step in program:
        known |= zip(node.outputs, step([known[tensor] for tensor in node.inputs], mode), strict=True)
    return known


@dataclass(frozen=True)
class CustomGradientStep:
    """Both directions were recorded, so both can be widened, and neither runs the user's code again."""

    inputs: tuple[int, ...]
    forward: Program
    outputs: tuple[int, ...]
    cotangents: Mapping[int, int]
    """The tensor that `backward` reads, for the position of each float output."""
    backward: Program
    gradients: Sequence[tuple[int, int]] | None
    """(input, its gradient); None if the user's gradient function raised."""

    def __call__(self, tensors: Sequence[Any], mode: Mode) -> Sequence[Any]:
        with without_gradients():
            known = _evaluate(self.forward, dict(zip(self.inputs, tensors, strict=True)), mode)
            results = [tf.identity(known[tensor]) for tensor in self.outputs]

        def gradient(*upstream: Any) -> list[Any]:
            if self.gradients is None:
                raise LookupError("the custom gradient cannot be computed")
            given = {tensor: tf.convert_to_tensor(upstream[at]) for at, tensor in self.cotangents.items()}
            found = _evaluate(self.backward, known | given, mode)
            parts = [[found[part] for of, part in self.gradients if of == tensor] for tensor in self.inputs]
            return [tf.add_n(each) if each else None for each in parts]

        set_gradient(results, tensors, gradient)
        return results


@dataclass(frozen=True)
class OpaqueStep:
    function: Any
    arguments: Sequence[Any]
    """As recorded."""
    fed: Mapping[int, Any]
    """The dtype of each of the node's inputs, by its position among the arguments."""
    kept: Sequence[int]
    """The positions of the node's outputs among the function's."""

    def __call__(self, tensors: Sequence[Any], mode: Mode) -> Sequence[Any]:
        return in_own_dtypes(self._call, tensors, [*self.fed.values()], mode)

    def _call(self, tensors: Sequence[Any]) -> list[Any]:
        arguments = list(self.arguments)
        for position, tensor in zip(self.fed, tensors, strict=True):
            arguments[position] = _variable(tensor) if arguments[position].dtype is tf.resource else tensor
        results = call_graph(self.function, arguments)
        return [results[position] for position in self.kept]


def _variable(value: Any) -> Any:
    """A graph reads its weights from variables. It gets new ones, which it may also write."""
    with without_gradients():
        handle = tf.Variable(value).handle
    set_gradient([handle], [value], lambda gradient: [tf.convert_to_tensor(gradient)])
    return handle
