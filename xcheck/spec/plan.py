"""A spec with every default resolved and every block unrolled."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from xcheck.ops.base import Convention, Op, Value


@dataclass(frozen=True)
class Layer:
    name: str
    """Unique, also among the inputs. Any text: a repeat's layers are `blocks.0.norm`."""
    kind: str
    """Its key in `xcheck.ops.LAYERS`."""
    stated: Mapping[str, Any]
    """The settings that the case wrote, validated, which a literal part copies unchanged."""
    op: Op
    inputs: tuple[str, ...]
    """Names of the plan's inputs or of earlier layers."""
    line: str
    """`file:line` in the case."""


@dataclass(frozen=True)
class Plan:
    """Every tensor between layers is in the reference's layout, in every framework."""

    convention: Convention
    inputs: tuple[str, ...]
    layers: tuple[Layer, ...]
    """In execution order; the last one gives the model's output."""
    values: Mapping[str, Value]
    """Of every input and every layer's output."""
