"""Reading model files, and writing checkpoints."""

from pathlib import Path
from typing import Any

import tensorflow as tf

from xcheck.errors import XcheckError
from xcheck_tensorflow.calling import entry_point
from xcheck_tensorflow.keras_internals import is_model
from xcheck_tensorflow.structure import Structure

_KERAS_WEIGHTS = ".weights.h5"


def load(path: Path) -> object:
    if not path.exists():
        raise XcheckError(f"{path}: no such file or folder")
    if path.name == "saved_model.pb":
        path = path.parent
    try:
        return _load_saved_model(path) if (path / "saved_model.pb").exists() else _load_keras(path)
    except XcheckError:
        raise
    except Exception as error:  # The loaders raise all kinds of errors for a damaged file.
        raise XcheckError(f"{path} cannot be loaded: {_first_cause(error)}") from None


def _first_cause(error: BaseException) -> str:
    """Keras wraps the error of a layer in one for each model around it, with the whole configuration."""
    while error.__context__:
        error = error.__context__
    return str(error).partition("Full object config")[0].strip()


def _load_keras(path: Path) -> object:
    import keras

    if path.name.endswith(_KERAS_WEIGHTS):
        raise XcheckError(
            f"{path} holds weights but no model\nhelp: point at a function that builds the model and loads them"
        )
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except (ValueError, TypeError) as error:
        if "safe_mode" not in str(error):
            raise
        raise XcheckError(
            f"{path} holds Python code, as a Lambda layer does, and xcheck runs no code from a model file\n"
            "help: if you trust the file, point at a function that loads it with `safe_mode=False`"
        ) from None


def _load_saved_model(path: Path) -> object:
    loaded = tf.saved_model.load(str(path))
    if callable(loaded) or not any(map(_reference_variables, loaded.signatures.values())):
        return loaded
    return _with_resource_variables(loaded, tf.train.load_checkpoint(str(path / "variables" / "variables")))


def _reference_variables(function: Any) -> list[Any]:
    return [each for each in function.graph.get_operations() if each.type in ("Variable", "VariableV2")]


def _with_resource_variables(loaded: Any, checkpoint: Any) -> object:
    """TensorFlow 1's variables are locked inside its graph; give the graph ones that can be read and set."""
    function = entry_point(loaded)
    graph, results = function.graph, function.structured_outputs
    trainable = {each.name for each in loaded.graph.get_collection("trainable_variables")}
    variables = {
        each.outputs[0].name: tf.Variable(
            checkpoint.get_tensor(each.name), name=each.name, trainable=each.outputs[0].name in trainable
        )
        for each in _reference_variables(function)
    }
    specs = function.structured_input_signature[1]

    def call(**inputs: Any) -> Any:
        arguments = [*(inputs[name] for name in specs), *function.captured_inputs]
        fed = {tensor.name: argument for tensor, argument in zip(graph.inputs, arguments, strict=True)}
        fed |= {name: variable.read_value() for name, variable in variables.items()}
        outputs = tf.graph_util.import_graph_def(
            graph.as_graph_def(), fed, [each.name for each in results.values()], ""
        )
        return dict(zip(results, outputs, strict=True))

    model = tf.Module()
    model.signatures = {"serving_default": tf.function(call).get_concrete_function(**specs)}
    model.source = loaded, variables
    return model


def export(model: Any, structure: Structure, path: Path) -> str:
    if is_model(model):
        name = str(path) if path.name.endswith(_KERAS_WEIGHTS) else f"{path}{_KERAS_WEIGHTS}"
        model.save_weights(name)
        return f"model.load_weights({name!r})"
    if (
        isinstance(model, tf.Module | tf.__internal__.tracking.AutoTrackable)
        or structure.modules.get("") is model
    ):
        tf.train.Checkpoint(model).write(str(path))
        return f"tf.train.Checkpoint(model).read({str(path)!r})"
    raise XcheckError("a function has no checkpoint format\nhelp: point at the model that holds its weights")
