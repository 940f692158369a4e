"""Steps for nodes that stand for many ops: custom gradients, and graphs that cannot be opened."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import tensorflow as tf

from xcheck.tape.data import Node
from xcheck.tape.live import Mode, Step
from xcheck_tensorflow.internals import call_graph, is_differentiating, without_gradients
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
        def function(*arguments: Any) -> Any:
            with without_gradients():
                known = _evaluate(self.forward, dict(zip(self.inputs, arguments, strict=True)), mode)

            def gradient(*upstream: Any) -> list[Any]:
                if self.gradients is None:
                    raise LookupError("the custom gradient cannot be computed")
                given = {tensor: tf.convert_to_tensor(upstream[at]) for at, tensor in self.cotangents.items()}
                found = _evaluate(self.backward, known | given, mode)
                parts = [
                    [found[part] for of, part in self.gradients if of == tensor] for tensor in self.inputs
                ]
                return [tf.add_n(each) if each else None for each in parts]

            return [known[tensor] for tensor in self.outputs], gradient

        return list(tf.custom_gradient(function)(*tensors))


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
        def function(*values: Any) -> Any:
            arguments, sources = list(self.arguments), []
            with tf.GradientTape() as tape:
                for position, value in zip(self.fed, values, strict=True):
                    # The graph reads its weights from variables; it gets copies, which it may also write.
                    is_variable = arguments[position].dtype == tf.resource
                    source = tf.Variable(value, trainable=False) if is_variable else value
                    arguments[position] = source.handle if is_variable else source
                    sources.append(source)
                    if watched and source.dtype.is_floating:
                        tape.watch(source)
                everything = call_graph(self.function, arguments)
            results = [everything[position] for position in self.kept]

            def gradient(*upstream: Any) -> list[Any]:
                pairs = [pair for pair in zip(results, upstream, strict=True) if pair[0].dtype.is_floating]
                targets, cotangents = zip(*pairs, strict=True)
                found = tape.gradient(targets, sources, [tf.convert_to_tensor(each) for each in cotangents])
                return [None if each is None else tf.convert_to_tensor(each) for each in found]

            return results, gradient

        watched = is_differentiating()
        return in_own_dtypes(
            lambda cast: tf.custom_gradient(function)(*cast), tensors, [*self.fed.values()], mode
        )
