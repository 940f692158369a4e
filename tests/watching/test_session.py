"""No result is stale, and the reference runs again only when it may be affected."""

import os
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import save_file

from xcheck.checks import Wishes, check
from xcheck.commands.shared import loaders_of
from xcheck.watching.keeping import KeepingPool
from xcheck.watching.session import Session

CASE = "reference: reference.py:model\nport: port.py:model\ninputs: x.npy"
TWICE = "def model(x):\n    return x * 2.0\n"
THRICE = TWICE.replace("2", "3")
SCALED = "def model(x):\n    return x * FACTOR\n"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """A folder on PYTHONPATH."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder := tmp_path_factory.mktemp("library")), prepend=":")
        yield folder


@pytest.fixture(scope="module")
def keeping(library):
    with KeepingPool(60) as pool:
        yield pool


class Watched:
    """A case in the folder `case`, whose reference logs each call."""

    def __init__(self, pool, root, write):
        self.root, self.write, self.checked = root, write, []
        log = f"    print(end='.', file=open({str(root / 'calls.log')!r}, 'a'), flush=True)\n    return"
        self.reference = TWICE.replace("    return", log)
        for name, text in {"case.yaml": CASE, "reference.py": self.reference, "port.py": TWICE}.items():
            write(f"case/{name}", text)
        np.save(root / "case/x.npy", np.linspace(1, 2, 8, dtype="float32"))
        self.session = Session(pool, partial(loaders_of, [str(root / "case")]), self._check, set())
        self.after_check = lambda: None

    def _check(self, case, pool):
        self.checked.append(os.path.basename(case.path))
        report = check(case, pool, Wishes(rounding=False))
        self.after_check()
        return report

    def verdict(self):
        assert self.session.changed()
        self.session.refresh()
        assert not self.session.changed()
        return self.session.reports()[0].verdict

    def after(self, name, text):
        self.write(name, text)
        return self.verdict()

    def calls(self):
        return len((self.root / "calls.log").read_text())


@pytest.fixture
def watched(keeping, tmp_path, write):
    return Watched(keeping, tmp_path, write)


def test_the_reference_is_kept_until_it_changes(watched):
    assert watched.verdict() == "equivalent"
    calls = watched.calls()
    assert watched.after("case/port.py", THRICE) == "diverged"
    assert watched.after("case/port.py", TWICE) == "equivalent"
    assert watched.calls() == calls
    assert watched.after("case/reference.py", watched.reference.replace("* 2", "* 3")) == "diverged"


@pytest.mark.parametrize("side", ["reference", "port"])
@pytest.mark.parametrize("place", ["beside", "package", "PYTHONPATH", "sys.path"])
def test_an_imported_file_saved_with_the_same_size_and_time(watched, library, side, place):
    file, line = {
        "beside": ("case/numbers_.py", "from numbers_ import FACTOR"),
        "package": ("case/parts/inner/values.py", "from parts.inner.values import FACTOR"),
        "PYTHONPATH": (library / f"{side}_lib/values.py", f"from {side}_lib.values import FACTOR"),
        "sys.path": (
            "other/far.py",
            f"import sys; sys.path.append('{watched.root}/other'); from far import *",
        ),
    }[place]
    file = watched.write(file, "FACTOR = 2.0")
    assert watched.after(f"case/{side}.py", f"{line}\n{SCALED}") == "equivalent"
    times = file.stat().st_atime_ns, file.stat().st_mtime_ns
    file.write_text("FACTOR = 3.0")
    os.utime(file, ns=times)
    assert watched.verdict() == "diverged"


def test_a_module_that_appears(watched):
    optional = f"try:\n    from extra import FACTOR\nexcept ImportError:\n    FACTOR = 2.0\n{SCALED}"
    assert watched.after("case/reference.py", optional) == "equivalent"
    assert watched.after("case/extra.py", "FACTOR = 3.0") == "diverged"


@pytest.mark.parametrize(
    ("folder", "path"),
    [
        ("case", "f'{HERE}/{\"w\"}.safetensors'"),
        ("far/away", "os.path.join(HERE, '../far/away', 'w.safetensors')"),
        ("far/away", "(FILE := json.load(open(f'{HERE}/settings.json')))"),
        ("given", "os.path.join(HERE, '..', 'given', 'w.safetensors')"),
    ],
)
def test_a_checkpoint_that_compiled_code_reads(watched, keeping, monkeypatch, folder, path):
    monkeypatch.setattr(keeping, "paths", [str(watched.root / "given")])
    file = watched.write(f"{folder}/w.safetensors", "")
    watched.write("case/settings.json", f'"{file}"')
    save_file({"factor": np.float32([2])}, file)
    code = "import json, os, safetensors\nHERE = os.path.dirname(__file__)\n"
    code += f"FACTOR = float(safetensors.safe_open({path}, 'np').get_tensor('factor')[0])\n{SCALED}"
    assert watched.after("case/reference.py", code) == "equivalent"
    save_file({"factor": np.float32([3])}, file)
    assert watched.verdict() == "diverged"


def test_inputs_and_the_case_file(watched):
    assert watched.after("case/port.py", "def model(x):\n    return x * x") == "diverged"
    watched.write("case/data.py", "import numpy as np\nx = np.ones(3, 'float32')")
    watched.write("case/port.py", "def model(x):\n    return x[:4] * 2.0")
    assert watched.after("case/case.yaml", CASE.replace("x.npy", "data.py:x")) == "equivalent"
    assert watched.after("case/data.py", "import numpy as np\nx = np.ones(5, 'float32')") == "diverged"
    np.save(watched.root / "x.npy", np.ones(4, "float32"))
    assert watched.after("case/case.yaml", CASE.replace("x.npy", "../x.npy")) == "equivalent"
    np.save(watched.root / "x.npy", np.ones(5, "float32"))
    assert watched.verdict() == "diverged"


def test_a_check_during_which_a_file_changed_is_not_shown(watched, capsys):
    edits = [THRICE]
    watched.after_check = lambda: edits and watched.write("case/port.py", edits.pop())
    assert watched.verdict() == "diverged"
    printed = capsys.readouterr()
    assert "equivalent" not in printed.out
    assert printed.err.count("port.py changed during the check; checking again") == 1


def test_watching_goes_on_after_errors(watched, library):
    assert watched.after("case/port.py", "def model(x:") == "error"
    assert watched.after("case/port.py", "from absent import model") == "error"
    assert watched.after(library / "absent.py", "import os\nos._exit(3)") == "error"
    assert watched.after(library / "absent.py", TWICE) == "equivalent"
    (watched.root / "case/port.py").unlink()
    assert watched.verdict() == "error"
    assert watched.after("case/port.py", TWICE) == "equivalent"
    assert watched.after("case/case.yaml", "port: [") == "error"
    assert watched.after("case/case.yaml", CASE) == "equivalent"


def test_only_affected_cases_are_checked(watched):
    watched.write("case/other.py", TWICE)
    watched.verdict()
    watched.after("case/second.yaml", CASE.replace("port.py", "other.py"))
    watched.after("case/other.py", THRICE)
    assert watched.checked == ["case.yaml", "second.yaml", "second.yaml"]
    for name in ("notes.md", "unused.py", ".port.py.swp", "port.py~", "4913", "__pycache__/x.bin"):
        watched.write(f"case/{name}", "text")
    assert not watched.session.changed()
    (watched.root / "case/second.yaml").unlink()
    watched.verdict()
    assert len(watched.session.reports()) == 1


@pytest.mark.parametrize("save", ["np.save(file, 1)", "save_file({'a': np.ones(1)}, file)"])
def test_a_file_that_the_check_writes_starts_no_other(watched, save):
    imports = "import numpy as np\nfrom safetensors.numpy import save_file"
    assert (
        watched.after("case/port.py", f"{imports}\nfile = __file__ + '.npy'\n{save}\n{TWICE}") == "equivalent"
    )


def test_a_patched_library_does_not_outlive_the_patch(watched):
    port = "import math\n{}\ndef model(x):\n    return x * math.sqrt(4)"
    assert watched.after("case/port.py", port.format("math.sqrt = float")) == "diverged"
    assert watched.after("case/port.py", port.format("")) == "equivalent"


def test_the_users_code_runs_as_written(watched):
    code = "def f(x): return abs(x)\nFACTOR = len(f.__code__.co_names) + 1.0"
    watched.write("case/helper.py", code)
    assert watched.after("case/port.py", f"from helper import FACTOR\n{SCALED}") == "equivalent"


def test_a_package_that_cannot_be_imported_twice(watched, library):
    once = "import sys\nassert not hasattr(sys, 'mark'), 'already registered'\nsys.mark = FACTOR = {}"
    watched.write(library / "once.py", once.format(2.0))
    assert watched.after("case/port.py", f"from once import FACTOR\n{SCALED}") == "equivalent"
    assert watched.after(library / "once.py", once.format(3.0)) == "diverged"
    assert watched.after("case/reference.py", f"from once import FACTOR\n{SCALED}") == "equivalent"
