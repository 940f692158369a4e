"""The checks that layers make of their settings and inputs."""

import math
from typing import TypeVar

from xcheck.ops.base import Misfit, Value
from xcheck.tape.data import Shape

T = TypeVar("T")

_INNER_ELEMENTS = 2**28


def or_default(value: T | None, default: T) -> T:
    return default if value is None else value


def listed(shapes: tuple[Shape, ...]) -> str:
    return ", ".join(str(list(shape)) for shape in shapes)


def affordable(elements: int, what: str) -> None:
    """For what a layer holds on the way, which may be far larger than its input and output."""
    if elements > _INNER_ELEMENTS:
        raise Misfit(
            f"{what} would have {elements:,} elements, over the limit of {_INNER_ELEMENTS:,}",
            help="use smaller sizes: a small model shows the same differences",
        )


def floats(value: Value) -> Shape:
    if value.dtype != "float":
        raise Misfit(
            f"this layer takes floats, but its input holds {value.dtype}s",
            help="make the input a float tensor, or pass ids through `embedding` first",
        )
    return value.shape


def only(inputs: tuple[Value, ...]) -> Value:
    if len(inputs) != 1:
        raise Misfit(
            f"this layer takes one input, not {len(inputs)}",
            help="join several tensors with `add`, `multiply` or `concat` first",
        )
    return inputs[0]


def one_float(inputs: tuple[Value, ...], least_rank: int = 1) -> Shape:
    shape = floats(only(inputs))
    if len(shape) < least_rank:
        raise Misfit(
            f"this layer needs at least {least_rank} axes, but its input has shape {list(shape)}",
            help="the first axis is the batch; `reshape` can add axes",
        )
    return shape


def several_floats(inputs: tuple[Value, ...]) -> list[Shape]:
    if len(inputs) < 2:
        raise Misfit(
            "this layer joins two or more inputs, but has one", help="name each tensor that it joins"
        )
    return [floats(value) for value in inputs]


def has_rank(shape: Shape, rank: int, axes: str) -> None:
    if len(shape) != rank:
        raise Misfit(
            f"this layer takes {rank} axes ({axes}), but its input has shape {list(shape)}",
            help="change the input's shape, or `reshape` it first",
        )


def at_least(setting: str, value: int, least: int = 1) -> int:
    if value < least:
        raise Misfit(
            f"`{setting}` must be at least {least}, not {value}",
            setting=setting,
            help=f"write {least} or more",
        )
    return value


def within(setting: str, value: float, low: float = -math.inf, high: float = math.inf) -> float:
    """Closed at both ends. Frameworks hold their constants in float32, so it must fit there."""
    if not abs(value) < 3e38:
        raise Misfit(f"`{setting}` is {value}", setting=setting, help="write a number that fits in float32")
    if not low <= value <= high:
        allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise Misfit(f"`{setting}` cannot be {value}", setting=setting, help=f"write a number {allowed}")
    return float(value)


def positive(setting: str, value: float) -> float:
    if within(setting, value) <= 0:
        raise Misfit(f"`{setting}` cannot be {value}", setting=setting, help="write a number above 0")
    return float(value)


def divides(setting: str, parts: int, size: int, what: str) -> int:
    if size % at_least(setting, parts):
        fits = ", ".join(str(n) for n in range(1, min(size, 64) + 1) if size % n == 0)
        raise Misfit(
            f"`{setting}` is {parts}, which does not divide the {size} {what}",
            setting=setting,
            help=f"these do: {fits}",
        )
    return parts


def axis_of(setting: str, axis: int, shape: Shape) -> int:
    """The axis counted from 0."""
    if not -len(shape) <= axis < len(shape):
        raise Misfit(
            f"an input of shape {list(shape)} has no axis {axis}",
            setting=setting,
            help=f"write an axis from {-len(shape)} to {len(shape) - 1}",
        )
    return axis % len(shape)


def per_axis(setting: str, value: T | tuple[T, ...], count: int) -> tuple[T, ...]:
    if not isinstance(value, tuple):
        return (value,) * count
    if len(value) != count:
        raise Misfit(
            f"`{setting}` has {len(value)} entries, for {count} spatial axes",
            setting=setting,
            help=f"write one number, or a list of {count}",
        )
    return value


def sizes(setting: str, value: int | tuple[int, ...], count: int, least: int = 1) -> Shape:
    return tuple(at_least(setting, size, least) for size in per_axis(setting, value, count))


def either(**two: object) -> None:
    """Exactly one of two settings is given."""
    first, second = two
    if (two[first] is None) == (two[second] is None):
        raise Misfit(
            f"this layer takes either `{first}` or `{second}`",
            setting=None if two[second] is None else second,
            help="write exactly one of them",
        )
