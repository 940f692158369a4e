"""The command, as a user runs it."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

XCHECK = str(Path(sys.executable).with_name("xcheck"))
ROOT = Path(__file__).parents[1]
FUNCTIONS = """
import os, subprocess, sys, time
import numpy as np

def plain(x):
    return np.tanh(x)

def other(x):
    return np.sin(x)

def noisy(x):
    print("chatter"); print("chatter", file=sys.stderr)
    return np.tanh(x)

def random(x):
    return x + np.random.default_rng().normal(size=x.shape)

def crashes(x):
    print("last words", flush=True)
    os.abort()

def hangs(x):
    child = subprocess.Popen(["sleep", "600"])
    with open("pids.part", "w") as file:
        print(os.getpid(), child.pid, file=file)
    os.rename("pids.part", "pids")
    time.sleep(600)

def raises():
    raise ValueError("[bold]no\\x1b[2J model")
"""


@pytest.fixture
def folder(tmp_path, write):
    write("code.py", FUNCTIONS)
    (tmp_path / "temporary").mkdir()
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(8, 8)))
    for port in ("plain", "other", "noisy", "random", "crashes", "hangs", "raises"):
        reference = "random" if port == "random" else "plain"
        write(f"{port}.yaml", f"reference: code.py:{reference}\nport: code.py:{port}\ninputs: x.npy\n")
    return tmp_path


def start(folder, *arguments):
    environment = {**os.environ, "TMPDIR": str(folder / "temporary")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # A test run in the background ignores SIGINT, and the command would inherit that.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    command = [XCHECK, *arguments]
    return subprocess.Popen(command, cwd=folder, env=environment, text=True, preexec_fn=listen, **pipes)


def xcheck(folder, *arguments):
    process = start(folder, *arguments)
    out, errors = process.communicate()
    return process.returncode, out, errors


def cases_in(folder):
    written = json.loads((folder / "report.json").read_text())
    assert written["format"] == 1
    return written["cases"]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def assert_nothing_is_left(folder):
    wait_for(lambda: not any(map(is_running, (folder / "pids").read_text().split())))
    assert not list((folder / "temporary").iterdir())


def test_the_demo(folder):
    case = str(ROOT / "cases" / "gelu.yaml")
    status, out, errors = xcheck(folder, "run", case, "--json", "report.json")
    assert (status, errors) == (0, "")
    assert "1. gelu-approximation (confirmed), forward, act in jax" in out
    assert "fix: act_1 = nnx.gelu(hidden_1, approximate=False)" in out
    [report] = cases_in(folder)
    assert (report["path"], report["verdict"]) == (case, "diverged")
    assert list(report["sides"]) == ["torch", "jax", "tensorflow", "onnx", "numpy"]
    assert all(0 < side["rounding"] < 1e-6 and side["device"] == "cpu" for side in report["sides"].values())
    [finding] = report["findings"]
    wanted = {"side": "jax", "phase": "forward", "step": None, "tensor": "act", "confirmed": True}
    assert finding.items() >= wanted.items()
    assert not list((folder / "temporary").iterdir())


@pytest.mark.parametrize(
    ("cases", "status"),
    [("plain noisy", 0), ("plain random", 3), ("random other", 1), ("other absent random", 2)],
)
def test_exit_status_of_a_batch(folder, cases, status):
    paths = [f"{name}.yaml" for name in cases.split()]
    found, out, errors = xcheck(folder, "run", *paths, "--json", "report.json")
    assert found == status
    assert [case["path"] for case in cases_in(folder)] == paths
    assert "chatter" not in out + errors


def test_an_expectation_that_does_not_hold_fails(folder, write):
    write("e.yaml", (folder / "plain.yaml").read_text() + "expect: {cause: padding}\n")
    status, out, _ = xcheck(folder, "run", "e.yaml")
    assert status == 1 and "NOT what the case expects" in out


def test_an_empty_folder_is_a_failing_case(folder):
    assert xcheck(folder, "run", "temporary", "plain.yaml", "--json", "report.json")[0] == 2
    assert [case["verdict"] for case in cases_in(folder)] == ["error", "equivalent"]


def test_compare(folder):
    status, out, _ = xcheck(folder, "compare", "code.py:plain", "code.py:other", "--inputs", "x.npy")
    assert status == 1
    assert "code.py:8   return np.sin(x)" in out


def test_two_cases_may_use_the_same_module_names(folder, write):
    for name, function in (("a", "tanh"), ("b", "sin")):
        write(f"many/{name}/helper.py", f"from numpy import {function} as f")
        write(f"many/{name}/port.py", "def apply(x):\n    from helper import f\n    return f(x)")
        write(
            f"many/{name}/case.yml",
            "reference: ../../code.py:plain\nport: port.py:apply\ninputs: ../../x.npy",
        )
    xcheck(folder, "run", "many", "--json", "report.json")
    assert [case["verdict"] for case in cases_in(folder)] == ["equivalent", "diverged"]


def test_users_text_stays_text(folder):
    status, _, errors = xcheck(folder, "run", "raises.yaml")
    assert status == 2
    assert "the port raised ValueError: [bold]no\\x1b[2J model" in errors
    assert "code.py:29" in errors and "xcheck/" not in errors


def test_a_crash_and_a_hang_stop_no_other_case(folder):
    cases = "crashes.yaml", "hangs.yaml", "plain.yaml"
    assert xcheck(folder, "run", *cases, "--timeout", "8", "--json", "report.json")[0] == 2
    crashed, hung, last = cases_in(folder)
    assert "crashed (Aborted" in crashed["error"] and "last words" in crashed["error"]
    assert "no answer in 8 s" in hung["error"]
    assert last["verdict"] == "equivalent"
    assert_nothing_is_left(folder)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interruption_leaves_nothing_behind(folder, number):
    process = start(folder, "run", "plain.yaml", "hangs.yaml", "--json", "report.json")
    wait_for((folder / "pids").exists)
    process.send_signal(number)
    _, errors = process.communicate(timeout=60)
    assert "Traceback" not in errors
    assert_nothing_is_left(folder)
    if number != signal.SIGKILL:
        assert [case["verdict"] for case in cases_in(folder)] == ["equivalent", "error"]


def test_bad_input_imports_no_framework(folder, write):
    write("bad.yaml", "inputs: {x: {shape: [2, 4]}}\nmodel:\n  - layer_norm: {epsilon: 1e-5}\n")
    command = [sys.executable, "-X", "importtime", XCHECK, "run", "bad.yaml"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 2
    assert "bad.yaml:3:18" in done.stderr and "eps" in done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported.isdisjoint({"torch", "jax", "tensorflow", "onnx", "xcheck.engine.runs"})


def test_a_checkpoint_is_never_unpickled(folder, write):
    write("model.pt", "cos\nsystem\n(S'touch ran'\ntR.")
    status, _, errors = xcheck(folder, "compare", "model.pt", "code.py:plain", "--inputs", "x.npy")
    assert status == 2 and "FILE.py:NAME" in errors
    assert not (folder / "ran").exists()


def test_explain(folder):
    assert "tanh" in xcheck(folder, "explain", "gelu-approximation")[1]
    assert "norm-epsilon" in xcheck(folder, "explain")[1]
    status, _, errors = xcheck(folder, "explain", "norm-epsilom")
    assert status == 2 and "norm-epsilon" in errors


@pytest.mark.parametrize(
    ("arguments", "meant"),
    [
        ("explain gelu", "gelu-approximation"),
        ("case.yaml --json", "xcheck run case.yaml --json"),
        ("run case.yaml --precision bf16", "bfloat16"),
    ],
)
def test_near_misses(folder, arguments, meant):
    status, _, errors = xcheck(folder, *arguments.split())
    assert status == 2 and f"did you mean `{meant}`?" in errors


def test_a_report_goes_to_standard_output_after_what_is_there(folder):
    (log := folder / "log").write_text("earlier\n")
    with log.open("a") as stream:
        subprocess.run([XCHECK, "run", "plain.yaml", "--json", "/dev/stdout"], cwd=folder, stdout=stream)
    before, brace, rest = log.read_text().partition("{")
    assert before.startswith("earlier\nequivalent") and json.loads(brace + rest)["format"] == 1
