"""A tape: one recorded run of one side, as pure data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

Kind: TypeAlias = Literal[
    "move",  # copies elements without arithmetic: identity, reshape, transpose, slice, concat, gather
    "cast",
    "detach",  # the same values, without a gradient
    "pad",
    "add",
    "sub",
    "mul",
    "div",
    "neg",
    "root",  # sqrt, rsqrt, pow
    "sum",  # sum or mean over axes
    "matmul",
    "conv",  # transposed ones too
    "pool",
    "resize",
    "norm",
    "softmax",
    "attention",
    "rnn",
    "dropout",  # an active one; its last input is the mask, which a random node drew
    "random",  # a draw; it replays as the recorded value
    "opaque",  # a call whose inside cannot be seen
    "other",
]
RoleName: TypeAlias = Literal["kernel", "table", "bias", "scale", "mean", "variance"]


@dataclass(frozen=True)
class Role:
    """What an op would do with an operand, were it a weight. This is how weights are paired."""

    operand: int
    """The position in the node's inputs."""
    name: RoleName
    axes: str = ""
    """For a kernel, a letter per axis: `k` spatial, `i` summed over, `o` kept, `b` shared with the data."""
    flipped: bool = False
    """The kernel is scattered (a transposed convolution), so it acts reversed along its `k` axes."""
    part: tuple[slice, ...] = ()
    """The part of the operand that has this role, where one operand holds several."""
    unit: int = 0
    """In an op with several kernels, a kernel and its bias share this number."""
    after: tuple[int, ...] = ()
    """The units of the same op whose results this kernel reads."""
    recurrent: bool = False
    """The kernel reads the state of a recurrent op; `after` is then the unit that reads its input."""


@dataclass(frozen=True)
class Node:
    """One op. Tensors are numbered, and each is written once."""

    op: str
    """The framework's own name for it."""
    kind: Kind
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    args: Mapping[str, Any] = field(default_factory=dict)
    """The other arguments, as plain Python data."""
    roles: tuple[Role, ...] = ()
    path: str = ""
    """The dotted path of the innermost module, without the model's own name."""
    lines: tuple[str, ...] = ()
    """`file:line` of each frame outside the frameworks, innermost first."""
    built: str | None = None
    """`file:line` at which the stock layer that runs this op was constructed."""
    complete: bool = False
    """`op` and `args` say everything: in one runtime, equal nodes compute equal values and gradients."""
    outside: bool = False
    """It ran in a training step, but in no call of the model or of one of its layers."""


@dataclass(frozen=True)
class Weight:
    value: Array
    parameter: bool
    """Learned, if perhaps frozen. Running statistics, masks and tables are not parameters."""
    trainable: bool
    gates: str = ""
    """In a stock recurrent layer, the order of the fused gates: letters of `ifgo` or of `rzn`."""


@dataclass(frozen=True)
class Failure:
    """An exception in the user's code."""

    message: str
    lines: tuple[str, ...] = ()
    """The user's frames, innermost first."""
    path: str = ""


@dataclass(frozen=True)
class Tape:
    """A tensor that is neither an input, a weight nor a node's output is a constant.

    So is what reads only a shape, as `zeros_like` does.
    """

    nodes: tuple[Node, ...]
    values: tuple[Array, ...]
    """Every tensor's value, by number. Floats narrower than float32 are widened, exactly."""
    narrow: Mapping[int, str]
    """The real dtype of each tensor that was widened."""
    inputs: Mapping[str, int]
    """Keyed, like `outputs`, by the names that `trees.leaves` gives."""
    weights: Mapping[str, int]
    outputs: Mapping[str, int]
    failure: Failure | None = None
    """The model raised. The tape holds what ran before, and no outputs."""
    escapes: tuple[tuple[int, int, str], ...] = ()
    """(nodes so far, tensor, line) for each float tensor that was read into Python or NumPy."""
    unseen: tuple[str, ...] = ()
    """What could not be recorded, in words for the report."""
    imposed: tuple[int, ...] = ()
    """Dropout masks that were made the same on both sides."""


def is_float(array: Array) -> bool:
    return bool(np.issubdtype(array.dtype, np.floating))


def is_inexact(array: Array) -> bool:
    """Real or complex floats."""
    return array.dtype.kind in "fc"
