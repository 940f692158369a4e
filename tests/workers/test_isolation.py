"""A side sees what its own code did to its process, and nothing that another's did."""

import sys
import venv
from pathlib import Path

import numpy as np
import pytest

from xcheck.case.data import Source
from xcheck.errors import XcheckError
from xcheck.workers.pool import Pool
from xcheck.workers.signs import leading_imports

CHANGES = {
    "torch": [
        ("torch.set_default_dtype(torch.float64)", "torch.get_default_dtype()"),
        ("torch.nn.functional.gelu = torch.tanh", "torch.nn.functional.gelu.__name__"),
        ("os.environ['SOME_SWITCH'] = '1'", "os.getenv('SOME_SWITCH')"),
        ("os.chdir(os.path.dirname(__file__))", "os.getcwd()"),
    ],
    "jax": [
        ("jax.config.update('jax_enable_x64', True)", "jax.numpy.ones(1).dtype"),
        ("jax.config.update('jax_num_cpu_devices', 3)", "jax.device_count()"),
    ],
    "tensorflow": [
        (
            "tf.config.threading.set_inter_op_parallelism_threads(1)",
            "tf.config.threading.get_inter_op_parallelism_threads()",
        ),
        ("tf.experimental.numpy.experimental_enable_numpy_behavior()", "hasattr(tf.Tensor, 'astype')"),
        ("keras.layers.Dense(1)", "keras.layers.Dense(1).name"),
    ],
}
DRAWS = {
    "torch": ["torch.rand(4)", "np.random.rand(4)", "random.random()"],
    "tensorflow": ["tf.random.normal([4])", "keras.random.normal([4])", "keras.initializers.HeNormal()([4])"],
}
IMPORTS = {"torch": "torch", "jax": "jax", "tensorflow": "tensorflow as tf, keras"}


@pytest.fixture
def source(write):
    def source(name, *lines):
        file = write(f"{name}.py", "\n".join(lines))
        return Source(file.parent, file, name="inputs")

    return source


@pytest.fixture
def seen(pool, source):
    def seen(framework, statements, readings):
        imports = f"import os, random, numpy as np, {IMPORTS[framework]}"
        read = f"inputs = [{', '.join(f'str({reading})' for reading in readings)}]"
        return pool.worker((framework,)).inputs(source("side", imports, *statements, read)).args

    return seen


@pytest.mark.parametrize("framework", CHANGES)
def test_settings_and_patches_do_not_carry_over(seen, framework):
    changes, readings = zip(*CHANGES[framework], strict=True)
    plain, changed = seen(framework, (), readings), seen(framework, changes, readings)
    assert [r for r, first, second in zip(readings, changed, plain, strict=True) if first == second] == []
    assert seen(framework, (), readings) == plain


@pytest.mark.parametrize("framework", DRAWS)
def test_unseeded_sides_draw_differently(seen, framework):
    assert set(seen(framework, (), DRAWS[framework])).isdisjoint(seen(framework, (), DRAWS[framework]))


@pytest.mark.parametrize(
    ("reference", "port", "inputs", "verdict"),
    [
        ("plain", "patching", "plain", "diverged"),
        ("patching", "plain", "plain", "diverged"),
        ("plain", "sine", "patching", "diverged"),
        ("patching", "sine", "plain", "equivalent"),
    ],
)
def test_a_patch_holds_for_its_own_side_alone(run_case, write, reference, port, inputs, verdict):
    text = "import torch\n{}\ndef model(x):\n    return torch.{}(x)\nx = torch.linspace(-2, 2, 12)"
    write("plain.py", text.format("", "tanh"))
    write("sine.py", text.format("", "sin"))
    write("patching.py", text.format("torch.tanh = torch.sin", "tanh"))
    report = run_case(f"reference: {reference}.py:model\nport: {port}.py:model\ninputs: {inputs}.py:x")
    assert report.verdict == verdict, str(report)


def test_a_framework_that_only_another_file_imports(pool, source):
    source("original", "import torch")
    converter = source("converter", "import jax, original", "inputs = [str(original.torch.rand(3))]")
    assert pool.worker(("jax",)).inputs(converter) != pool.worker(("jax",)).inputs(converter)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A worker in an environment with libraries that note in which process they were imported."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    [site] = folder.glob("lib/*/site-packages")
    for name in ("numpy", "numpy.libs"):
        (site / name).symlink_to(Path(np.__file__).parents[1] / name)
    libraries = {
        "plain/__init__.py": "import random\nNAME = random.random(), np.random.random()",
        "plain/patching.py": "np.tanh = np.sin",
        "switched.py": "MODE = os.getenv('MODE')",
        "seeding.py": "np.random.seed(0)",
        "threaded.py": "from multiprocessing.pool import ThreadPool\npool = ThreadPool(1)",
        "user.py": "import plain",
        "broken.py": "raise ValueError('half done')",
    }
    for name, text in libraries.items():
        (site / name).parent.mkdir(exist_ok=True)
        (site / name).write_text(f"import os, numpy as np\nPID = os.getpid()\n{text}")
    with Pool(60) as pool:
        yield pool.worker((), python=folder / "bin" / Path(sys.executable).name)


@pytest.fixture
def value(installed, source):
    def value(statements, expression):
        text = source("side", statements, "import numpy as np", f"inputs = [str({expression})]")
        [found] = installed.inputs(text).args
        installed.clear()
        return found

    return value


def test_a_library_is_imported_once_for_the_sides_that_begin_with_it(value):
    assert value("import plain", "plain.PID") == value("import os, plain", "plain.PID")


def test_what_a_library_does_reaches_only_the_sides_that_import_it(value):
    found = [value(line, "np.tanh.__name__") for line in ("import plain.patching", "import plain", "") * 2]
    assert found == ["sin", "tanh", "tanh"] * 2


def test_code_before_an_import_still_runs_before_it(value):
    assert value("import switched", "switched.MODE") == "None"
    assert value("import os\nos.environ['MODE'] = 'fast'\nimport switched", "switched.MODE") == "fast"


def test_a_librarys_seed_and_threads_are_not_lost(value):
    for _ in range(2):
        assert value("import seeding", "np.random.rand()") == str(np.random.RandomState(0).rand())
        assert value("import threaded", "threaded.pool.apply_async(abs, [-3]).get(10)") == "3"


def test_the_users_module_comes_before_an_installed_one(value, write):
    assert value("import user", "hasattr(user.plain, 'OWN')") == "False"
    write("plain.py", "OWN = True")
    assert value("import user", "hasattr(user.plain, 'OWN')") == "True"


def test_a_library_that_cannot_be_imported_is_blamed_on_the_users_line(value):
    for _ in range(2):
        with pytest.raises(XcheckError, match=r"(?s)half done.*side.py:1 +import broken"):
            value("import broken", "1")


def test_leading_imports(source):
    source("helper", "import c", "import side", "import never")
    first = source(
        "side", '"""Text."""', "import os, a.b", "from b import x, y", "import helper", "import late"
    )
    assert leading_imports(first) == (("a.b", ()), ("b", ("x", "y")), ("c", ()))
    source("package/__init__", "import first", "first.configure()")
    assert leading_imports(source("package/model", "import second")) == (("first", ()),)
