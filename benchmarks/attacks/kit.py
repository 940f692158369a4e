"""The record of a case, and the source files that it stands for."""

import re
from dataclasses import dataclass, field
from functools import partial
from textwrap import dedent, indent

DATA = """\
import numpy as np


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def normal(self, *shape):
        return self.rng.standard_normal(shape)

    def uniform(self, low, high, *shape):
        return self.rng.uniform(low, high, shape)

    def ints(self, low, high, *shape):
        return self.rng.integers(low, high, shape)


def cast(value):
    value = np.ascontiguousarray(value)
    return value.astype("{dtype}") if value.dtype.kind == "f" else value
"""

TORCH = ["import torch", "import torch.nn.functional as F", "from torch import nn"]
JAX = ["import jax", "import jax.numpy as jnp", "import optax"]
IMPORTS = {
    "torch": TORCH,
    "onnx": TORCH,
    "nnx": [*JAX, "from flax import nnx"],
    "linen": [*JAX, "from flax import linen as nn"],
    "keras": ["import keras", "import tensorflow as tf", "from keras import ops"],
    "numpy": [],
}
DENSE = {
    "torch": "nn.Linear({0}, {1})",
    "nnx": "nnx.Linear({0}, {1}, rngs=rngs)",
    "linen": "nn.Dense({1})",
    "keras": "keras.layers.Dense({1})",
}
PARAMETER = {
    "torch": "nn.Parameter(torch.tensor(data.cast({value})))",
    "nnx": "nnx.Param(jnp.asarray(data.cast({value})))",
    "linen": 'self.param("{name}", lambda _: jnp.asarray(data.cast({value})))',
    "keras": 'keras.Variable(data.cast({value}), name="{name}")',
}
CLASS = {
    "torch": ("nn.Module", "__init__(self)", "forward"),
    "nnx": ("nnx.Module", "__init__(self, rngs)", "__call__"),
    "linen": ("nn.Module", "setup(self)", "__call__"),
    "keras": ("keras.Model", "__init__(self)", "call"),
}
BUILD = {
    "torch": ["torch.manual_seed({seed})", "return Model(){double}.{mode}()"],
    "nnx": ["return Model(nnx.Rngs({seed}))"],
    "linen": ["model = Model()", "return model, model.init(jax.random.key({seed}), *data.inputs())"],
    "keras": [
        "keras.utils.set_random_seed({seed})",
        "model = Model()",
        "model(*data.inputs())",
        "return model",
    ],
}


@dataclass
class Side:
    framework: str
    body: tuple[str, ...]
    init: str  # further lines of the constructor
    top: str  # definitions before the model
    train: str  # the body of make_step


def side(framework, *body, init="", top="", train=""):
    return Side(framework, body, init, top, train)


torch, nnx, linen, keras, onnx, numpy = (
    partial(side, name) for name in ("torch", "nnx", "linen", "keras", "onnx", "numpy")
)


@dataclass
class Case:
    """A reference, a correct port, and the replacement that makes the port faulty.

    `inputs`, `targets` and `weights` map names to NumPy expressions, in which `r` is a `Draw`. An input may
    use the inputs before it. A weight that is a pair of sizes is a dense layer; `self.a` and `self.b` are
    dense layers of 8 by 8 unless `weights` says otherwise. `witness` maps inputs or weights to expressions
    of their given value `v`, on which the fault shows if the given values hide it.
    """

    name: str
    says: str
    reference: Side
    port: Side
    fault: tuple[str, str]
    inputs: dict = field(default_factory=lambda: {"x": "r.normal(4, 8)"})
    weights: dict = field(default_factory=dict)
    witness: dict = field(default_factory=dict)
    targets: dict = field(default_factory=dict)
    steps: int = 0
    keep: bool = False
    dtype: str = "float32"
    arguable: bool = False  # `inconclusive` is as right as `diverged`

    def files(self, faulty):
        port = self.source(self.port, seed=0 if self.keep else 1)
        old, new = self.fault
        if port.count(old) != 1:
            raise ValueError(f"{self.name}: {old!r} occurs {port.count(old)} times in the port")
        return {
            "case.yaml": self.yaml(),
            "data.py": self.data(),
            "reference.py": self.source(self.reference, seed=0),
            "port.py": port.replace(old, new) if faulty else port,
        }

    def yaml(self):
        lines = []
        for role, each in ("reference", self.reference), ("port", self.port):
            model = {"onnx": f"{role}.onnx", "numpy": f"{role}.py:forward"}.get(
                each.framework, f"{role}.py:build"
            )
            lines.append(
                f"{role}: " + (f"{{model: {model}, step: {role}.py:make_step}}" if self.steps else model)
            )
        lines.append("inputs: data.py:inputs")
        if self.steps:
            lines += ["targets: data.py:targets", f"steps: {self.steps}"]
        return "\n".join([*lines, f"weights: {'keep' if self.keep else 'copy'}\n"])

    def data(self):
        parts = [DATA.format(dtype=self.dtype)]
        for seed, name, arrays in (10, "inputs", self.inputs), (11, "targets", self.targets):
            if arrays:
                lines = [f"r = Draw({seed})", *(f"{key} = {value}" for key, value in arrays.items())]
                result = ", ".join(f"cast({key})" for key in arrays) + "," * (len(arrays) == 1)
                parts.append(block(f"def {name}()", [*lines, f"return ({result})"]))
        return "\n\n".join(parts)

    def source(self, each, seed):
        arguments = ", ".join(self.inputs)
        parts = [dedent(each.top).strip() + "\n"] if each.top else []
        if each.framework == "numpy":
            parts.append(block(f"def forward({arguments})", each.body))
        else:
            parts += self.model(each, seed, arguments)
        if each.train:
            parts.append(block("def make_step(model)", [each.train]))
        code = "\n\n".join(parts)
        imports = [
            "import copy",
            "import math",
            "import numpy as np",
            *IMPORTS[each.framework],
            "import data",
        ]
        used = [line for line in imports if re.search(rf"(?<![\w.]){line.split()[-1]}\.", code)]
        return "\n".join(used) + "\n\n\n" + code

    def model(self, each, seed, arguments):
        kind = "torch" if each.framework == "onnx" else each.framework
        dense = {name: (8, 8) for name in "ab" if f"self.{name}(" in "".join(self.reference.body)}
        lines = []
        for name, value in (dense | self.weights).items():
            made = (
                DENSE[kind].format(*value)
                if isinstance(value, tuple)
                else PARAMETER[kind].format(name=name, value=value)
            )
            lines.append(f"self.{name} = {made}")
        if any(re.search(r"\br\.", line) for line in lines):
            lines.insert(0, f"r = data.Draw({seed})")
        if kind in ("torch", "keras"):
            lines.insert(0, "super().__init__()")
        lines += each.init.splitlines()
        base, constructor, call = CLASS[kind]
        methods = [
            block(f"def {constructor}", lines or ["pass"]),
            block(f"def {call}(self, {arguments})", each.body),
        ]
        words = {
            "seed": seed,
            "double": ".double()" * (self.dtype == "float64"),
            "mode": "train" if self.steps else "eval",
        }
        build = block("def build()", [line.format(**words) for line in BUILD[kind]])
        return [block(f"class Model({base})", methods), build]


def block(head, lines):
    return f"{head}:\n" + indent("\n".join(lines).rstrip(), "    ") + "\n"
