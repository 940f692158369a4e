import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers

from xcheck.errors import XcheckError
from xcheck.tape.protocol import Inputs
from xcheck_tensorflow import files, runtime


def dense_model():
    return keras.Sequential([keras.Input((3,)), layers.Dense(2, activation="tanh", name="dense")])


class Scale(tf.Module):
    def __init__(self, function=tf.sin):
        self.function = function
        self.factor = tf.Variable([2.0, 3.0])

    @tf.function(input_signature=[tf.TensorSpec([None, 2]), tf.TensorSpec([None], tf.int32)])
    def __call__(self, x, ids):
        return self.function(x * self.factor) + tf.gather(self.factor, ids)[:, None]


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_keras_files(suffix, tmp_path, check, normal):
    model, x = dense_model(), normal(2, 3)
    model.save(tmp_path / f"model{suffix}")
    tape = check(runtime.load(tmp_path / f"model{suffix}"), x, native=False)
    np.testing.assert_array_equal(tape.values[tape.outputs[""]], model(x))
    assert list(tape.weights) == ["dense.kernel", "dense.bias"]


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_keras_2_files_keep_their_meaning(suffix, tmp_path, check, normal):
    start, x = tf_keras.Input((3,)), normal(2, 3)
    model = tf_keras.Model(start, tf_keras.layers.Dense(3, activation="hard_sigmoid")(start) + start[:, :1])
    model.compile("adam", "mse")
    model.save(str(tmp_path / f"model{suffix}"))
    tape = check(runtime.load(tmp_path / f"model{suffix}"), x)
    np.testing.assert_array_equal(tape.values[tape.outputs[""]], model(x))


def test_keras_3_stands_in_only_where_it_means_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "find_spec", lambda _: None)
    for name in ("relu", "hard_sigmoid"):
        start = tf_keras.Input((3,))
        tf_keras.Model(start, tf_keras.layers.Dense(2, activation=name)(start)).save(tmp_path / f"{name}.h5")
    assert isinstance(runtime.load(tmp_path / "relu.h5"), keras.Model)
    with pytest.raises(XcheckError, match="pip install tf_keras"):
        runtime.load(tmp_path / "hard_sigmoid.h5")


@pytest.mark.parametrize("package", [keras, tf_keras])
@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_code_in_a_file_is_refused(package, suffix, tmp_path):
    model = package.Sequential([package.Input((3,)), package.layers.Lambda(lambda x: x * 2)])
    model.save(str(tmp_path / f"model{suffix}"))
    with pytest.raises(XcheckError, match="holds Python code"):
        runtime.load(tmp_path / f"model{suffix}")


@pytest.mark.parametrize("name", ["model.keras", "model.h5", "model.weights.h5", "saved_model.pb"])
def test_a_damaged_file_is_named(name, tmp_path):
    (tmp_path / name).write_text("not a model")
    with pytest.raises(XcheckError, match=tmp_path.name):
        runtime.load(tmp_path / name)


def test_an_exported_keras_model_is_opened(tmp_path, check, normal):
    model = keras.Sequential(
        [keras.Input((3, 2)), layers.GRU(2, name="gru"), layers.Dense(2, name="dense")], name="net"
    )
    model.export(tmp_path, verbose=False)
    x = normal(2, 3, 2)
    tape = check(runtime.load(tmp_path), x, native=False)
    np.testing.assert_allclose(tape.values[tape.outputs[""]], model(x), atol=1e-6)
    assert len(tape.weights) == 5
    assert "net.dense.kernel" in tape.weights
    assert "dense" in [node for node in tape.nodes if node.kind == "matmul"][-1].path


def test_a_saved_module_takes_other_integers(tmp_path, check, normal):
    tf.saved_model.save(Scale(), tmp_path)
    loaded = runtime.load(tmp_path)
    tape = check(
        loaded, normal(2, 2), np.array([1, 0]), native=lambda x, ids: loaded(x, tf.cast(ids, "int32"))
    )
    assert list(tape.weights) == ["factor"]
    assert "Sin" in {node.op for node in tape.nodes}
    assert runtime.side(loaded).about().input_shapes == ((None, 2), (None,))


def test_a_saved_model_is_what_it_serves(tmp_path, normal):
    model, x, ids = Scale(), normal(2, 2), np.array([1, 0], np.int32)
    serve = tf.function(lambda x, ids: {"y": model(x / 255, ids)}, model.__call__.input_signature)
    tf.saved_model.save(model, tmp_path, signatures=serve.get_concrete_function())
    side = runtime.side(runtime.load(tmp_path))
    np.testing.assert_allclose(side.run(Inputs((x, ids)), {})["y"], model(x / 255, ids), 1e-6)
    assert list(side.record(Inputs((x, ids)), {}).weights) == ["factor"]


def test_a_default_signature_leaves_inputs_in_their_order(tmp_path, normal):
    module, x, y = tf.Module(), normal(2, 3), normal(2, 3) + 1
    module.__call__ = tf.function(lambda b, a: b - a, [tf.TensorSpec([None, 3])] * 2)
    tf.saved_model.save(module, tmp_path / "raw", signatures=module.__call__)
    starts = tf_keras.Input((3,), name="b"), tf_keras.Input((3,), name="a")
    tf_keras.Model(list(starts), starts[0] - starts[1]).save(str(tmp_path / "keras"))
    for name, inputs in (("raw", (x, y)), ("keras", ([x, y],))):
        np.testing.assert_allclose(
            runtime.side(runtime.load(tmp_path / name)).run(Inputs(inputs), {})[""], x - y
        )


def test_a_graph_that_cannot_be_opened_is_opaque(tmp_path, check, normal):
    tf.saved_model.save(Scale(tf.custom_gradient(lambda x: (tf.round(x), lambda dy: dy * 3))), tmp_path)
    tape = check(runtime.load(tmp_path), normal(2, 2), np.array([1, 0], np.int32), exact=False)
    (node,) = tape.nodes
    assert (node.kind, node.inputs[-1]) == ("opaque", tape.weights["factor"])


@pytest.mark.parametrize("resource", [False, True])
def test_tensorflow_1_signatures(resource, tmp_path, check, normal):
    v1, kernel = tf.compat.v1, normal(3, 2)
    with tf.Graph().as_default(), v1.Session() as session:
        x, a, b = (v1.placeholder(tf.float32, [None, width]) for width in (3, 2, 2))
        y = x @ v1.Variable(kernel, name="layer/w", use_resource=resource) * a - b
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "old"), {"x": x, "b": b, "a": a}, {"y": y})
    loaded, given = runtime.load(tmp_path / "old"), {"x": normal(2, 3), "a": normal(2, 2), "b": normal(2, 2)}
    tape = check(loaded, native=False, **given)
    np.testing.assert_allclose(
        tape.values[tape.outputs["y"]], given["x"] @ kernel * given["a"] - given["b"], 1e-5
    )
    assert {name: weight.trainable for name, weight in runtime.side(loaded).weights().items()} == {
        "layer.w": True
    }
    assert "matmul" in {node.kind for node in tape.nodes}
    with pytest.raises(XcheckError, match="by name"):
        runtime.side(loaded).record(Inputs(tuple(given.values())), {})


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize("build", [dense_model, Scale])
def test_an_export_loads_natively(build, wrap, tmp_path):
    source, model = build(), build()
    side = runtime.side((lambda *args: source(*args)) if wrap else source)
    before = side.weights()
    code = side.export(
        {name: weight.value * 0 + 7 for name, weight in before.items()}, tmp_path / "it's"
    ).code
    exec(code, {"model": model, "tf": tf})
    assert all((variable.numpy() == 7).all() for variable in model.variables)
    assert not any((weight.value == 7).any() for weight in side.weights().values())
