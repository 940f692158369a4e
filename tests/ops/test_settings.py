import pytest
from pydantic import TypeAdapter, ValidationError

from xcheck.ops import LAYERS
from xcheck.ops.base import Misfit, Value

CONVENTIONS = ("torch", "jax", "tensorflow", "onnx")
IMAGE, SEQUENCE = Value((2, 8, 8, 8)), Value((2, 5, 6))


def resolve(kind, settings, convention, *inputs):
    op = TypeAdapter(LAYERS[kind]).validate_python(settings).resolve(convention, *inputs)
    op.shape(*(value.shape for value in inputs))
    return op


@pytest.mark.parametrize("kind", LAYERS)
def test_every_layer_has_its_own_manual_entry_and_refuses_unknown_keys(kind):
    assert not LAYERS[kind].__doc__.startswith(LAYERS[kind].__name__)
    with pytest.raises(ValidationError, match="unknown"):
        TypeAdapter(LAYERS[kind]).validate_python({"unknown": 1})


@pytest.mark.parametrize(
    ("kind", "settings", "field", "expected"),
    [
        ("gelu", {}, "form", ["erf", "tanh", "erf", "erf"]),
        ("leaky_relu", {}, "slope", [0.01, 0.01, 0.3, 0.01]),
        ("hard_sigmoid", {}, "ramp", [1 / 6, 1 / 6, 1 / 6, 0.2]),
        ("batch_norm", {}, "eps", [1e-5, 1e-5, 1e-3, 1e-5]),
        ("batch_norm", {"momentum": 0.9}, "update_rate", [0.9, 0.1, 0.1, 0.1]),
        ("layer_norm", {}, "eps", [1e-5, 1e-6, 1e-3, 1e-5]),
        ("instance_norm", {}, "scale", [False, True, True, True]),
        ("max_pool2d", {"kernel": 2}, "stride", [(2, 2), (1, 1), (2, 2), (1, 1)]),
        ("avg_pool2d", {"kernel": 2}, "pad_value", [0, 0, None, None]),
        (
            "conv2d",
            {"features": 1, "kernel": [4, 1]},
            "pads",
            [((0, 0),) * 2, ((1, 2), (0, 0))] + [((0, 0),) * 2] * 2,
        ),
        ("conv2d", {"features": 1, "kernel": 3, "stride": 2, "padding": "same"}, "pads", [((0, 1),) * 2] * 4),
    ],
)
def test_defaults_are_the_references(kind, settings, field, expected):
    assert [getattr(resolve(kind, settings, name, IMAGE), field) for name in CONVENTIONS] == expected


@pytest.mark.parametrize(
    ("kind", "settings", "inputs", "setting", "says"),
    [
        ("dense", {"features": 0}, [SEQUENCE], "features", "at least 1"),
        ("dense", {"features": 1}, [SEQUENCE, SEQUENCE], None, "one input"),
        ("relu", {}, [Value((2,), "int", (0, 1))], None, "takes floats"),
        ("conv2d", {"features": 4, "kernel": 3}, [SEQUENCE], None, "batch, channels, height, width"),
        ("conv2d", {"features": 4, "kernel": 9}, [IMAGE], "kernel", "does not fit"),
        ("conv2d", {"features": 4, "kernel": [3]}, [IMAGE], "kernel", "for 2 spatial axes"),
        ("conv2d", {"features": 3, "kernel": 3, "groups": 2}, [IMAGE], "groups", "3 features"),
        ("conv2d", {"features": 1, "kernel": 1, "padding": 10**6, "stride": 10**6}, [IMAGE], None, "limit"),
        ("conv_transpose2d", {"features": 1, "kernel": 1, "padding": 4}, [IMAGE], "padding", "whole output"),
        ("max_pool2d", {"kernel": 2, "padding": 2}, [IMAGE], "padding", "nothing but padding"),
        ("layer_norm", {"eps": float("nan")}, [IMAGE], "eps", "nan"),
        ("layer_norm", {"axis": 4}, [IMAGE], "axis", "no axis 4"),
        ("embedding", {"features": 2, "vocabulary": 5}, [Value((2,), "int", (0, 5))], "vocabulary", "0 to 5"),
        ("attention", {"heads": 4}, [SEQUENCE], "heads", "6 features"),
        ("attention", {"heads": 2, "rotary": True}, [SEQUENCE], None, "pairs"),
        ("attention", {"heads": 2}, [SEQUENCE, SEQUENCE], None, "mask"),
        ("resize", {"scale": 1.3}, [IMAGE], "scale", "round"),
        ("reshape", {"shape": [7, -1]}, [IMAGE], "shape", "1024 elements"),
        ("pad", {"padding": 8, "mode": "reflect"}, [IMAGE], "padding", "size 8"),
        ("add", {}, [SEQUENCE, Value((2, 5, 3))], None, "cannot add"),
        ("concat", {}, [SEQUENCE, IMAGE], None, "cannot be joined"),
        ("dropout", {"rate": 0.1, "keep_prob": 0.9}, [IMAGE], "keep_prob", "either"),
        ("dropout", {"keep_prob": 0}, [IMAGE], "keep_prob", "every element"),
    ],
)
def test_a_misfit_names_its_setting_and_helps(kind, settings, inputs, setting, says):
    with pytest.raises(Misfit, match=says) as caught:
        resolve(kind, settings, "torch", *inputs)
    assert caught.value.setting == setting
    assert caught.value.help
