import pytest

from xcheck.case.data import Source
from xcheck.case.sources import inputs_source, model_source, parse_source
from xcheck.errors import XcheckError


@pytest.fixture
def folder(tmp_path):
    for name in ("my models/port.py", "saved/saved_model.pb", "blob", "model.pt", "12:30.npy"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "linked.onnx").symlink_to("blob")
    return tmp_path.resolve()


def test_each_form(folder):
    port = folder / "my models/port.py"
    assert parse_source("my models/port.py:Net.build", folder) == Source(folder, port, name="Net.build")
    assert parse_source(f"{port}:build", folder).file == port
    assert parse_source("package.module:build", folder) == Source(
        folder, module="package.module", name="build"
    )
    assert inputs_source("12:30.npy", folder) == Source(folder, folder / "12:30.npy")
    assert model_source("saved/", folder) == Source(folder, folder / "saved")
    assert model_source("linked.onnx", folder) == Source(folder, folder / "linked.onnx")


@pytest.mark.parametrize(
    ("parse", "text", "part"),
    [
        (parse_source, "my models/prot.py:build", "did you mean `my models/port.py`?"),
        (parse_source, "absent/x.npy", "paths are relative to"),
        (parse_source, "my models/port.py", "write `my models/port.py:NAME`"),
        (parse_source, "my models/port.py:build()", "with no call"),
        (parse_source, "my models/port:build", "neither a .py file"),
        (parse_source, "", "not a path"),
        (parse_source, "x" * 5000, "does not exist"),
        (model_source, "model.pt", "write a function that builds the model"),
        (model_source, "my models", "a folder with saved_model.pb"),
        (inputs_source, "model.pt", ".npy, .npz, .safetensors"),
    ],
    ids=lambda value: str(getattr(value, "__name__", value))[:30],
)
def test_bad_sources(folder, parse, text, part):
    with pytest.raises(XcheckError) as caught:
        parse(text, folder)
    assert part in str(caught.value)
