import os
import subprocess
import sys

SCRIPT = """
import sys
from xcheck_tensorflow import runtime, startup
assert "tensorflow" not in sys.modules
startup.preload()
runtime.start("cpu")
print(sorted({"jax", "torch", "scipy", "pandas", "requests", "matplotlib", "tf_keras"} & set(sys.modules)))

from tensorflow.python.keras.engine import training_v1
import scipy.sparse
print(training_v1.issparse(scipy.sparse.eye(2)), training_v1.issparse([]))

try:
    runtime.start("cuda")
except Exception as error:
    print(type(error).__name__, "finds no GPU" in str(error))
"""


def test_a_worker_defers_what_tensorflow_does_not_need_and_refuses_a_missing_gpu():
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True, env=env
    )
    assert result.stdout.splitlines() == ["[]", "True False", "XcheckError True"]
