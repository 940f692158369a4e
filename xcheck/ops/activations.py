"""Activation functions and softmax."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

import numpy as np

from xcheck.ops.base import Convention, Op, Settings, Slot, Value
from xcheck.ops.checks import axis_of, one_float, or_default, positive, within
from xcheck.ops.special import normal_cdf, sigmoid, softmax
from xcheck.tape.data import Array, Shape

Function: TypeAlias = Literal[
    "relu", "leaky_relu", "gelu", "swish", "sigmoid", "tanh", "elu", "selu",
    "softplus", "mish", "hard_sigmoid", "hard_swish", "hard_tanh",
]  # fmt: skip
GeluForm: TypeAlias = Literal["erf", "tanh", "sigmoid"]

QUICK_GELU = 1.702
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@dataclass(frozen=True, kw_only=True)
class Activation(Op):
    """A function of each element. A parameter that the function does not read keeps its default."""

    function: Function
    form: GeluForm = "erf"
    """Of gelu."""
    slope: float = 0.0
    """Of leaky_relu, below zero."""
    cap: float | None = None
    """Of relu: its greatest value."""
    alpha: float = 1.0
    """Of elu: alpha * (exp(x) - 1) below zero."""
    beta: float = 1.0
    """Of swish, x * sigmoid(beta * x), and of softplus, log(1 + exp(beta * x)) / beta."""
    trainable: bool = False
    """Swish reads the slot `beta`, which is drawn around the field."""
    ramp: float = 1 / 6
    """Of hard_sigmoid and hard_swish: clip(ramp * x + 1/2, 0, 1)."""

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]

    def slots(self, *inputs: Shape) -> dict[str, Slot]:
        return {"beta": Slot((1,), 0.2, mean=self.beta)} if self.trainable else {}

    def apply(self, inputs: tuple[Array, ...], weights: dict[str, Array]) -> Array:
        (x,) = inputs
        y: Array
        match self.function:
            case "relu":
                y = np.clip(x, 0, self.cap)
            case "leaky_relu":
                y = np.where(x < 0, self.slope * x, x)
            case "gelu" if self.form == "erf":
                y = x * normal_cdf(x)
            case "gelu" if self.form == "tanh":
                y = x * sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
            case "gelu":
                y = x * sigmoid(QUICK_GELU * x)
            case "swish":
                y = x * sigmoid(x * (weights["beta"] if self.trainable else self.beta))
            case "sigmoid":
                y = sigmoid(x)
            case "tanh":
                y = np.tanh(x)
            case "elu":
                y = _elu(x, self.alpha)
            case "selu":
                y = _SELU_SCALE * _elu(x, _SELU_ALPHA)
            case "softplus":
                y = np.logaddexp(self.beta * x, 0) / self.beta
            case "mish":
                y = x * np.tanh(np.logaddexp(x, 0))
            case "hard_sigmoid":
                y = np.clip(self.ramp * x + 0.5, 0, 1)
            case "hard_swish":
                y = x * np.clip(self.ramp * x + 0.5, 0, 1)
            case "hard_tanh":
                y = np.clip(x, -1, 1)
        return y


def _elu(x: Array, alpha: float) -> Array:
    return np.where(x < 0, alpha * np.expm1(np.minimum(x, 0)), x)


@dataclass(frozen=True, kw_only=True)
class Softmax(Op):
    axis: int
    log: bool = False

    def shape(self, *inputs: Shape) -> Shape:
        axis_of("axis", self.axis, inputs[0])
        return inputs[0]

    def apply(self, inputs: tuple[Array, ...], weights: dict[str, Array]) -> Array:
        (x,) = inputs
        if not self.log:
            return softmax(x, self.axis)
        shifted = x - x.max(self.axis, keepdims=True)
        # The greatest term, exactly 1, is kept out of the sum, where it would swamp the small ones.
        ties = (shifted == 0).sum(self.axis, x.dtype, keepdims=True) - 1
        y: Array = shifted - np.log1p(
            np.exp(shifted).sum(self.axis, keepdims=True, where=shifted != 0) + ties
        )
        return y


@dataclass(frozen=True, kw_only=True)
class _ActivationLayer(Settings):
    def resolve(self, convention: Convention, *inputs: Value) -> Op:
        one_float(inputs)
        return self.activation(convention)

    def activation(self, convention: Convention) -> Activation:
        return self.OP

    OP: ClassVar[Activation]


@dataclass(frozen=True, kw_only=True)
class ReluLayer(_ActivationLayer):
    """max(x, 0), and no more than `cap` if that is given."""

    cap: float | None = None

    def activation(self, convention: Convention) -> Activation:
        return Activation(function="relu", cap=None if self.cap is None else positive("cap", self.cap))


@dataclass(frozen=True, kw_only=True)
class Relu6Layer(_ActivationLayer):
    """clip(x, 0, 6)."""

    OP = Activation(function="relu", cap=6.0)


@dataclass(frozen=True, kw_only=True)
class LeakyReluLayer(_ActivationLayer):
    """x above zero, `slope` * x below. The default slope is 0.3 for Keras's layer, else 0.01."""

    slope: float | None = None

    def activation(self, convention: Convention) -> Activation:
        slope = or_default(self.slope, 0.3 if convention == "tensorflow" else 0.01)
        return Activation(function="leaky_relu", slope=within("slope", slope, 0, 1))


@dataclass(frozen=True, kw_only=True)
class GeluLayer(_ActivationLayer):
    """x * Phi(x). `approximate` is false (erf), true or `tanh`, or `sigmoid` for x * sigmoid(1.702 x).

    JAX approximates with tanh by default; the others do not.
    """

    approximate: bool | Literal["none", "tanh", "sigmoid"] | None = None

    def activation(self, convention: Convention) -> Activation:
        forms: dict[object, GeluForm] = {True: "tanh", "tanh": "tanh", "sigmoid": "sigmoid"}
        form = forms.get(or_default(self.approximate, convention == "jax"), "erf")
        return Activation(function="gelu", form=form)


@dataclass(frozen=True, kw_only=True)
class SiluLayer(_ActivationLayer):
    """x * sigmoid(x)."""

    OP = Activation(function="swish")


@dataclass(frozen=True, kw_only=True)
class SwishLayer(_ActivationLayer):
    """x * sigmoid(`beta` * x). With `trainable`, beta is a weight drawn around the given value."""

    beta: float = 1.0
    trainable: bool = False

    def activation(self, convention: Convention) -> Activation:
        return Activation(function="swish", beta=within("beta", self.beta), trainable=self.trainable)


@dataclass(frozen=True, kw_only=True)
class SigmoidLayer(_ActivationLayer):
    """1 / (1 + exp(-x))."""

    OP = Activation(function="sigmoid")


@dataclass(frozen=True, kw_only=True)
class TanhLayer(_ActivationLayer):
    """tanh(x)."""

    OP = Activation(function="tanh")


@dataclass(frozen=True, kw_only=True)
class EluLayer(_ActivationLayer):
    """x above zero, `alpha` * (exp(x) - 1) below."""

    alpha: float = 1.0

    def activation(self, convention: Convention) -> Activation:
        return Activation(function="elu", alpha=positive("alpha", self.alpha))


@dataclass(frozen=True, kw_only=True)
class SeluLayer(_ActivationLayer):
    """1.0507 * elu(x) with alpha 1.6733."""

    OP = Activation(function="selu")


@dataclass(frozen=True, kw_only=True)
class SoftplusLayer(_ActivationLayer):
    """log(1 + exp(`beta` * x)) / `beta`."""

    beta: float = 1.0

    def activation(self, convention: Convention) -> Activation:
        return Activation(function="softplus", beta=positive("beta", self.beta))


@dataclass(frozen=True, kw_only=True)
class MishLayer(_ActivationLayer):
    """x * tanh(softplus(x))."""

    OP = Activation(function="mish")


@dataclass(frozen=True, kw_only=True)
class HardSigmoidLayer(_ActivationLayer):
    """clip(`slope` * x + 1/2, 0, 1). The default slope is 0.2 in ONNX, else 1/6."""

    slope: float | None = None

    def activation(self, convention: Convention) -> Activation:
        slope = or_default(self.slope, 0.2 if convention == "onnx" else 1 / 6)
        return Activation(function="hard_sigmoid", ramp=positive("slope", slope))


@dataclass(frozen=True, kw_only=True)
class HardSwishLayer(_ActivationLayer):
    """x * clip(x / 6 + 1/2, 0, 1)."""

    OP = Activation(function="hard_swish")


@dataclass(frozen=True, kw_only=True)
class HardTanhLayer(_ActivationLayer):
    """clip(x, -1, 1)."""

    OP = Activation(function="hard_tanh")


@dataclass(frozen=True, kw_only=True)
class SoftmaxLayer(Settings):
    """exp(x) / sum(exp(x)) along `axis`, by default the last."""

    axis: int = -1
    LOG: ClassVar[bool] = False

    def resolve(self, convention: Convention, *inputs: Value) -> Op:
        axis_of("axis", self.axis, one_float(inputs))
        return Softmax(axis=self.axis, log=self.LOG)


@dataclass(frozen=True, kw_only=True)
class LogSoftmaxLayer(SoftmaxLayer):
    """The logarithm of softmax along `axis`, by default the last."""

    LOG = True
