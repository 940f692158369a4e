"""Every kind of side, against every other, through the workers."""

import runpy
import textwrap

import numpy as np
import pytest

FILES = {
    "in_torch.py": """
        import torch
        from torch import nn

        def build():
            head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)
            return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), *head)

        def save(folder):
            torch.onnx.export(build(), (torch.ones(2, 3, 6, 5),), f"{folder}/model.onnx", dynamo=False)
    """,
    "in_keras.py": """
        import keras
        import tensorflow as tf

        def build(keras=keras):
            layers = keras.layers
            stack = [layers.Conv2D(4, 3, activation="relu"), layers.GlobalAveragePooling2D(), layers.Dense(2)]
            return keras.Sequential([keras.Input((6, 5, 3)), *stack])

        def legacy():
            import tf_keras
            return build(tf_keras)

        class Raw(tf.Module):
            def __init__(self):
                shapes = (3, 3, 3, 4), (4,), (4, 2), (2,)
                self.w = [tf.Variable(tf.random.normal(shape)) for shape in shapes]

            @tf.function(input_signature=[tf.TensorSpec((None, 6, 5, 3))])
            def __call__(self, x):
                h = tf.nn.relu(tf.nn.conv2d(x, self.w[0], 1, "VALID") + self.w[1])
                return tf.reduce_mean(h, (1, 2)) @ self.w[2] + self.w[3]

        def save(folder):
            build().save(f"{folder}/model.keras")
            legacy().save(f"{folder}/model.h5")
            tf.saved_model.save(Raw(), f"{folder}/saved")
    """,
    "in_flax.py": """
        import jax
        from flax import linen, nnx

        class New(nnx.Module):
            def __init__(self):
                self.conv = nnx.Conv(3, 4, (3, 3), padding="VALID", rngs=nnx.Rngs(0))
                self.out = nnx.Linear(4, 2, rngs=nnx.Rngs(1))

            @nnx.jit
            def __call__(self, x):
                return self.out(jax.vmap(lambda h: nnx.relu(h).mean((0, 1)))(self.conv(x)))

        class Old(linen.Module):
            @linen.compact
            def __call__(self, x):
                h = linen.remat(linen.Conv)(4, (3, 3), padding="VALID")(x)
                return linen.Dense(2)(linen.relu(h).mean((1, 2)))

        def old():
            return Old(), Old().init(jax.random.key(0), jax.numpy.ones((1, 6, 5, 3)))
    """,
}
FIRST = ["in_torch.py:build", "model.onnx"]
LAST = [
    *(f"in_keras.py:{name}" for name in ("build", "legacy", "Raw")),
    *("model.keras", "model.h5", "saved", "in_flax.py:New", "in_flax.py:old"),
]
SIDES = FIRST + LAST


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sides")
    for name, text in FILES.items():
        (folder / name).write_text(textwrap.dedent(text))
        runpy.run_path(str(folder / name)).get("save", print)(folder)
    images = np.random.default_rng(0).normal(size=(2, 6, 5, 3))
    np.save(folder / "last.npy", images)
    np.save(folder / "first.npy", images.transpose(0, 3, 1, 2))
    return folder


@pytest.mark.parametrize("turn", [0, 1, 4, 9])
@pytest.mark.parametrize("reference", SIDES)
def test_is_equivalent(run_case, folder, reference, turn):
    port = SIDES[(SIDES.index(reference) + turn) % len(SIDES)]
    inputs = "first.npy" if reference in FIRST else "last.npy"
    report = run_case(
        f"reference: {folder / reference}\nport: {folder / port}\ninputs: {folder / inputs}\nweights: copy"
    )
    assert report.verdict == "equivalent", str(report)
    assert report.segments >= 3
    assert bool(report.not_compared) == ("model.onnx" in (reference, port))
