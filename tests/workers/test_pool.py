"""Processes that end, in every way."""

import os
from multiprocessing.connection import Connection

import pytest

from xcheck.case.data import Source
from xcheck.errors import XcheckError
from xcheck.tape.protocol import Inputs
from xcheck.workers.pool import Pool

SIDE = """
    import os, signal
    import numpy as np

    def pids(x):
        return np.array([os.getpid(), os.getppid()])

    def greedy(x):
        return np.ones(1 << 58, np.uint8)

    def killed(x):
        os.kill(os.getpid(), signal.SIGKILL)

    def orphaned(x):
        os.kill(os.getppid(), signal.SIGKILL)
        return np.array([os.getpid()])
"""


@pytest.fixture
def side(write):
    file = write("side.py", SIDE)

    def side(pool, name):
        opened = pool.worker(()).open("the port", Source(file.parent, file, name=name))
        return lambda: next(iter(opened.run(Inputs((1.0,)), {}).values())).tolist()

    return side


def exists(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_a_side_ends_with_its_case_and_its_parent_with_the_pool(side):
    with Pool() as pool:
        (first, parent), (second, _) = side(pool, "pids")(), side(pool, "pids")()
        pool.clear()
        assert first != second and not exists(first) and not exists(second)
        last, same = side(pool, "pids")()
        assert same == parent
    assert not exists(last) and not exists(parent)


def test_an_interrupted_request_leaves_no_answer_for_the_next(pool, side, monkeypatch):
    """pytest goes on after a test's timeout, with the same pool."""

    def interrupt(*_):
        raise KeyboardInterrupt

    run = side(pool, "pids")
    for interrupted in (run, pool.worker(()).ready):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Connection, "poll", interrupt)
            interrupted()
        with pytest.raises(XcheckError, match="was ended"):
            run()
        assert len(side(pool, "pids")()) == 2


@pytest.mark.parametrize("name", ["greedy", "killed"])
def test_running_out_of_memory_is_said_and_ends_no_other_side(pool, side, name):
    other = side(pool, "pids")
    with pytest.raises(XcheckError, match="ran out of memory") as raised:
        side(pool, name)()
    assert "Traceback" not in str(raised.value)
    assert len(other()) == 2


def test_a_parent_that_dies_is_replaced(side):
    with Pool() as pool:
        side(pool, "orphaned")()
        pool.clear()
        assert len(side(pool, "pids")()) == 2


@pytest.mark.parametrize(
    ("module", "huge"),
    [
        ("numpy", "ones(1 << 50)"),
        ("torch", "ones(1 << 50)"),
        ("jax.numpy", "ones((1 << 25, 1 << 25))"),
        ("tensorflow", "ones([1 << 50])"),
    ],
)
def test_a_port_that_runs_out_of_memory_has_no_verdict(run_case, write, module, huge):
    text = f"""
        import numpy, {module} as m
        x = numpy.ones(3, "float32")
        plain = lambda x: m.abs(x)
        greedy = lambda x: m.abs(x) * m.{huge}.ndim
    """
    write("code_.py", text)
    report = run_case("reference: code_.py:plain\nport: code_.py:greedy\ninputs: code_.py:x")
    assert report.verdict == "error" and "ran out of memory" in report.error, str(report)


def test_a_parent_with_a_thread_is_not_forked(side, write, monkeypatch):
    start = "import threading, time\nthreading.Thread(target=time.sleep, args=[600], daemon=True).start()"
    monkeypatch.setenv("PYTHONPATH", str(write("site/sitecustomize.py", start).parent), prepend=":")
    with Pool() as pool:
        (first, parent), (second, _) = side(pool, "pids")(), side(pool, "pids")()
    assert parent == os.getpid() and first != second and not exists(first) and not exists(second)
