"""Prove the labels by running both sides, with the weights moved by name.

Each runner takes and gives arrays in PyTorch's layout, under PyTorch's names.
"""

import sys
import types

import jax
import jax.numpy as jnp
import keras
import numpy as np
import onnxruntime
import tensorflow as tf
import torch
from flax import nnx, traverse_util

# A correct twin's error is below the first. A fault's is above the second, and MARGIN times the twin's.
LIMITS = {"float32": (3e-5, 3e-5), "float64": (1e-12, 1e-11)}
MARGIN = 50
NAMES = {"kernel": "weight", "embedding": "weight", "embeddings": "weight"}


def torch_name(path):
    return ".".join([*path[:-1], NAMES.get(path[-1], path[-1])])


def to_torch(path, value):
    return np.moveaxis(np.array(value), (-1, -2), (0, 1)) if path[-1] == "kernel" else np.array(value)


def from_torch(path, value):
    return np.moveaxis(value, (0, 1), (-1, -2)) if path[-1] == "kernel" else value


def channels_last(x):
    return x.transpose(0, 2, 3, 1) if x.ndim == 4 else x


def channels_first(x):
    return x.transpose(0, 3, 1, 2) if x.ndim == 4 else x


def several(out):
    return tuple(out) if isinstance(out, tuple | list) else (out,)


def cotangent(index, shape):
    return np.asarray(np.random.default_rng(index).standard_normal(tuple(shape)), "float32")


def last_cotangent(index, shape):
    return channels_last(cotangent(index, channels_first(np.empty(shape)).shape))


class Torch:
    tensor = staticmethod(torch.tensor)

    def __init__(self, module):
        self.model = module.build()

    def weights(self):
        return {name: p.detach().numpy().copy() for name, p in self.model.named_parameters()}

    def load(self, weights):
        for name, p in self.model.named_parameters():
            p.data.copy_(torch.tensor(weights[name]))

    def run(self, inputs):
        xs = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in inputs]
        outs = several(self.model(*xs))
        parts = [p for y in outs for p in ((y.real, y.imag) if y.is_complex() else (y,))]
        terms = [
            (p * torch.tensor(cotangent(i, p.shape))).sum() for i, p in enumerate(parts) if p.requires_grad
        ]
        self.model.zero_grad()
        if terms:
            sum(terms).backward()

        def grad(x):
            return (torch.zeros_like(x) if x.grad is None else x.grad).numpy().copy()

        by_input = {i: grad(x) for i, x in enumerate(xs) if x.requires_grad}
        by_weight = {name: grad(p) for name, p in self.model.named_parameters()}
        return [y.detach().resolve_conj().numpy() for y in outs], by_input, by_weight


class Jax:
    tensor = staticmethod(jnp.asarray)

    def weights(self):
        return {torch_name(path): to_torch(path, value) for path, value in self.flat().items()}

    def load(self, weights):
        self.assign({path: jnp.asarray(from_torch(path, weights[torch_name(path)])) for path in self.flat()})

    def run(self, inputs):
        xs = {i: jnp.asarray(channels_last(x)) for i, x in enumerate(inputs)}

        def total(floats, flat):
            outs = several(self.apply(flat, [floats.get(i, x) for i, x in xs.items()]))
            parts = [p for y in outs for p in ((y.real, y.imag) if y.dtype.kind == "c" else (y,))]
            terms = [
                (p * last_cotangent(i, p.shape)).sum() for i, p in enumerate(parts) if p.dtype.kind == "f"
            ]
            return sum(terms, 0.0), outs

        floats = {i: x for i, x in xs.items() if x.dtype.kind == "f"}
        (by_input, by_weight), outs = jax.grad(total, (0, 1), has_aux=True)(floats, self.flat())
        return (
            [channels_first(np.array(y)) for y in outs],
            {i: channels_first(np.array(g)) for i, g in by_input.items()},
            {torch_name(path): to_torch(path, g) for path, g in by_weight.items()},
        )


class Nnx(Jax):
    def __init__(self, module):
        self.model = module.build()

    def flat(self):
        return traverse_util.flatten_dict(nnx.to_pure_dict(nnx.state(self.model, nnx.Param)))

    def assign(self, flat, model=None):
        nnx.update(model or self.model, traverse_util.unflatten_dict(flat))

    def apply(self, flat, xs):
        model = nnx.clone(self.model)
        self.assign(flat, model)
        return model(*xs)


class Linen(Jax):
    def __init__(self, module):
        self.model, variables = module.build()
        self.params = traverse_util.flatten_dict(variables.get("params", {}))

    def flat(self):
        return self.params

    def assign(self, flat):
        self.params = flat

    def apply(self, flat, xs):
        return self.model.apply({"params": traverse_util.unflatten_dict(flat)}, *xs)


class Keras:
    tensor = staticmethod(tf.constant)

    def __init__(self, module):
        self.model = module.build()
        self.variables = {}
        for name, member in vars(self.model).items():
            if isinstance(member, keras.Variable):
                self.variables[(name,)] = member
            elif isinstance(member, keras.Layer):
                self.variables |= {(name, v.name): v for v in member.trainable_weights}

    def weights(self):
        return {torch_name(path): to_torch(path, v.numpy()) for path, v in self.variables.items()}

    def load(self, weights):
        for path, v in self.variables.items():
            v.assign(from_torch(path, weights[torch_name(path)]))

    def run(self, inputs):
        xs = [tf.constant(channels_last(x)) for x in inputs]
        floats = {i: x for i, x in enumerate(xs) if x.dtype.is_floating}
        with tf.GradientTape() as tape:
            tape.watch(floats)
            outs = several(self.model(*xs))
            parts = [
                p for y in outs for p in ((tf.math.real(y), tf.math.imag(y)) if y.dtype.is_complex else (y,))
            ]
            terms = [
                tf.reduce_sum(p * last_cotangent(i, p.shape))
                for i, p in enumerate(parts)
                if p.dtype.is_floating
            ]
            total = sum(terms, tf.constant(0.0))
        sources = floats, {path: v.value for path, v in self.variables.items()}
        by_input, by_weight = tape.gradient(total, sources, unconnected_gradients="zero")
        return (
            [channels_first(np.array(y)) for y in outs],
            {i: channels_first(np.array(tf.convert_to_tensor(g))) for i, g in by_input.items()},
            {torch_name(path): to_torch(path, tf.convert_to_tensor(g)) for path, g in by_weight.items()},
        )


class Numpy:
    def __init__(self, module):
        self.forward = module.forward

    def run(self, inputs):
        return [np.asarray(y) for y in several(self.forward(*inputs))], None, None


class Onnx:
    def __init__(self, module):
        self.session = onnxruntime.InferenceSession(module.__file__.removesuffix("py") + "onnx")

    def run(self, inputs):
        feed = {each.name: x for each, x in zip(self.session.get_inputs(), inputs, strict=True)}
        return self.session.run(None, feed), None, None


RUNNERS = {"torch": Torch, "nnx": Nnx, "linen": Linen, "keras": Keras, "numpy": Numpy, "onnx": Onnx}


def load(path):
    module = sys.modules[path.stem] = types.ModuleType(path.stem)
    module.__file__ = str(path)
    exec(compile(path.read_text(), path, "exec"), vars(module))
    return module


def export(folder):
    inputs = tuple(map(torch.tensor, load(folder / "data.py").inputs()))
    torch.onnx.export(load(folder / "port.py").build(), inputs, folder / "port.onnx", dynamo=False)


def error(a, b, floor=0.0):
    """The largest difference, as a share of the reference's largest value."""
    a, b = np.asarray(a), np.asarray(b)
    if a.shape != b.shape:
        raise ValueError(f"shapes {a.shape} and {b.shape}")
    if a.dtype.kind in "biu":
        return float((a != b).any())
    finite = np.isfinite(a)
    if not np.isfinite(b[finite]).all() or not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return np.inf
    scale = max(float(np.abs(a[finite]).max(initial=0)), floor, 1e-30)
    return float(np.abs(a[finite] - b[finite]).max(initial=0)) / scale


def group(word, ours, theirs):
    """Errors of tensors that belong together; one that cancels to rounding takes its scale from the rest."""
    floor = 1e-2 * max((float(np.abs(a[np.isfinite(a)]).max(initial=0)) for a in ours.values()), default=0)
    return {f"{word} {name}": error(a, theirs[name], floor) for name, a in ours.items()}


def trajectory(runner, module, batch, steps):
    step, start = module.make_step(runner.model), runner.weights()
    for _ in range(steps):
        loss = step(*map(runner.tensor, batch))
        yield float(loss), {name: value - start[name] for name, value in runner.weights().items()}


def errors(case, folder, witness):
    """The error of each output, gradient and training step of the port in `folder`."""
    data = load(folder / "data.py")
    modules = load(folder / "reference.py"), load(folder / "port.py")
    reference, port = RUNNERS[case.reference.framework](modules[0]), RUNNERS[case.port.framework](modules[1])

    def varied(values):
        return {
            name: data.cast(eval(witness[name], {"np": np, "r": data.Draw(12), "v": v}))
            if name in witness
            else v
            for name, v in values.items()
        }

    inputs = list(varied(dict(zip(case.inputs, data.inputs(), strict=True))).values())
    if case.reference.framework in ("nnx", "linen", "keras"):
        inputs = [channels_first(x) for x in inputs]
    if not case.keep or witness.keys() - case.inputs.keys():
        weights = varied(reference.weights())
        if weights.keys() != port.weights().keys():
            raise ValueError(f"weights {list(weights)} and {list(port.weights())}")
        reference.load(weights)
        port.load(weights)
    ours, theirs = reference.run(inputs), port.run(inputs)
    found = {f"output {i}": error(a, b) for i, (a, b) in enumerate(zip(ours[0], theirs[0], strict=True))}
    if ours[1] is not None and theirs[1] is not None:
        found |= {f"gradient of input {i}": error(g, theirs[1][i]) for i, g in ours[1].items()}
        found |= group("gradient of", ours[2], theirs[2])
    if case.steps:
        batch = [*inputs, *data.targets()]
        runs = (
            trajectory(reference, modules[0], batch, case.steps),
            trajectory(port, modules[1], batch, case.steps),
        )
        for t, (a, b) in enumerate(zip(*runs, strict=True)):
            found |= {f"step {t} loss": error(a[0], b[0])} | group(f"step {t} change of", a[1], b[1])
    return found


def prove(case, root):
    """Return whether both labels hold, and the evidence."""
    agrees, differs = LIMITS[case.dtype]
    evidence = None
    for where, witness in [("given", {}), *[("witness", case.witness)] * bool(case.witness)]:
        twin = errors(case, root / "correct" / case.name, witness)
        worst = max(twin, key=twin.get)
        if twin[worst] > agrees:
            return False, f"the twin differs: {where}, {worst}, {twin[worst]:.1e}"
        fault = errors(case, root / "faulty" / case.name, witness)
        shown = [name for name, size in fault.items() if size > max(differs, MARGIN * twin[name])]
        if shown and not evidence:
            evidence = f"{where}, {shown[0]}: {fault[shown[0]]:.1e}, twin {twin[shown[0]]:.1e}"
    return bool(evidence), evidence or f"the fault does not show: {max(fault.values()):.1e}"
