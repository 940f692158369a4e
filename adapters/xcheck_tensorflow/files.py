"""Reading model files, and writing checkpoints."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tensorflow as tf

from xcheck.errors import XcheckError
from xcheck.tape.protocol import EXPORT_MARK
from xcheck.versions import is_older
from xcheck_tensorflow import keras2
from xcheck_tensorflow.calling import entry_point
from xcheck_tensorflow.keras_internals import is_model
from xcheck_tensorflow.structure import Structure

_KERAS_WEIGHTS = ".weights.h5"
_SAFE_KERAS = "3.14"
"""In older versions, `safe_mode` has holes, or does not apply to `.h5` at all."""
_INDEX_FOOTER = 48
_REFERENCES = ("Variable", "VariableV2")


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
    if path.name.endswith(_KERAS_WEIGHTS):
        raise XcheckError(
            f"{path} holds weights but no model\n"
            "help: point at a function that builds the model and loads them"
        )
    refusal = XcheckError(
        f"{path} holds Python code, as a Lambda layer does, and xcheck runs no code from a model file\n"
        "help: if you trust the file, point at a function that loads it with `safe_mode=False`"
    )
    old = keras2.configuration(path)
    if keras2.holds_code(old):
        raise refusal
    if old and find_spec("tf_keras"):
        import tf_keras

        return tf_keras.models.load_model(str(path), compile=False)
    too_old = XcheckError(
        f"Keras 2 saved {path}, and Keras 3 cannot stand in\nhelp: run `pip install tf_keras`"
    )
    if "hard_sigmoid" in str(old):  # Keras 3 would load it, with another slope.
        raise too_old
    import keras

    if is_older(keras.__version__, _SAFE_KERAS) and not keras2.is_plain(path):
        raise refusal
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except (ValueError, TypeError) as error:
        if old:
            raise too_old from None
        if "safe_mode" in str(error):
            raise refusal from None
        raise


def _load_saved_model(path: Path) -> object:
    loaded = tf.saved_model.load(str(path))
    if not any(map(_reference_variables, loaded.signatures.values())):
        return loaded
    return _with_resource_variables(loaded, tf.train.load_checkpoint(str(path / "variables" / "variables")))


def _reference_variables(function: Any) -> list[Any]:
    return [each for each in function.graph.get_operations() if each.type in _REFERENCES]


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
    definition = graph.as_graph_def()
    for node in definition.node:
        if node.op in (
            *_REFERENCES,
            "Placeholder",
        ):  # Nothing will read it, but it must exist to be replaced.
            node.op, dtype = "Const", node.attr["dtype"].type
            node.attr.clear()
            node.attr["dtype"].type = dtype
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto([], dtype))

    def call(**inputs: Any) -> Any:
        arguments = [*tf.nest.flatten(inputs), *function.captured_inputs]
        fed = {tensor.name: argument for tensor, argument in zip(graph.inputs, arguments, strict=True)}
        fed |= {name: variable.read_value() for name, variable in variables.items()}
        outputs = tf.graph_util.import_graph_def(
            definition, fed, [each.name for each in results.values()], ""
        )
        return dict(zip(results, outputs, strict=True))

    loaded.signatures = {"serving_default": tf.function(call).get_concrete_function(**specs)}
    loaded.variables = [*loaded.variables, *variables.values()]
    return loaded


def export(structure: Structure, path: Path) -> tuple[str, Any]:
    """Returns the code that loads it, and its `model`: for a function, the module that holds the weights."""
    for name, module in structure.modules.items():
        if not all(weight.startswith(f"{name}.") for weight in structure.variables if name):
            continue
        if is_model(module):
            file = str(path) if path.name.endswith(_KERAS_WEIGHTS) else f"{path}{_KERAS_WEIGHTS}"
            module.save_weights(file)
            _mark(Path(file))
            return f"model.load_weights({file!r})", module
        if isinstance(module, tf.__internal__.tracking.Trackable):
            tf.train.Checkpoint(module).write(str(path))
            for part in path.parent.iterdir():
                if part.name.startswith(f"{path.name}.data-"):
                    _mark(part)
            _mark(Path(f"{path}.index"), before=_INDEX_FOOTER)
            return f"tf.train.Checkpoint(model).read({str(path)!r})", module
    raise XcheckError(
        "no checkpoint can be written, since no one Keras model or tf.Module holds all the weights\n"
        "help: put them in one, and point at that"
    )


def _mark(file: Path, before: int = 0) -> None:
    """Insert it that many bytes from the end. These formats go by offsets, and never read what lies there."""
    with file.open("r+b") as stream:
        end = stream.seek(-before, os.SEEK_END)
        footer = stream.read()
        stream.seek(end)
        stream.write(EXPORT_MARK.encode() + footer)
