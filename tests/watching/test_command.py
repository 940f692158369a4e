"""`--watch` as a user runs it, and progress on a terminal."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

# A suite that runs in the background passes on that Ctrl-C is ignored.
HEEDING = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
XCHECK = [sys.executable, "-c", f"{HEEDING}; from xcheck.cli import main; main()"]
TWICE = "def model(x):\n    return x * 2.0\n"


@pytest.fixture
def folder(tmp_path, write):
    write("case.yaml", "reference: reference.py:model\nport: port.py:model\ninputs: x.npy")
    write("reference.py", TWICE)
    write("port.py", TWICE)
    np.save(tmp_path / "x.npy", np.linspace(1, 2, 8, dtype="float32"))
    return tmp_path


@pytest.mark.parametrize(
    "arguments",
    ["run case.yaml --watch", "compare reference.py:model port.py:model --inputs x.npy --watch-path more"],
)
def test_a_session(folder, write, arguments):
    command = [*XCHECK, *arguments.split(), "--json", "report.data", "--html", "page.html"]
    with (
        (folder / "printed.data").open("w") as printed,
        subprocess.Popen(command, cwd=folder, stdout=printed, stderr=subprocess.PIPE, text=True) as process,
    ):
        try:
            assert any("watching for changes" in line for line in process.stderr)
            assert '"equivalent"' in json.dumps(json.loads((folder / "report.data").read_text()))
            page = (folder / "page.html").read_text()
            write("saved.tmp", TWICE.replace("2", "3")).replace(folder / "port.py")
            assert next(line for line in process.stderr if line.strip()).endswith("changed: port.py\n")
            assert any("watching for changes" in line for line in process.stderr)
        finally:
            process.send_signal(signal.SIGINT)
        assert process.stderr.read() == ""
    assert process.returncode == 1
    assert '"diverged"' in (folder / "report.data").read_text()
    assert (folder / "page.html").read_text() != page


def test_progress_shows_on_a_terminal_and_not_in_a_pipe(folder, write):
    write("port.py", f"import time\ntime.sleep(2.3)\n{TWICE}")
    ours, theirs = pty.openpty()
    options = {"cwd": folder, "stdout": subprocess.DEVNULL, "env": {**os.environ, "TERM": "xterm"}}
    with (
        subprocess.Popen([*XCHECK, "run", "case.yaml"], stderr=subprocess.PIPE, **options) as piped,
        subprocess.Popen([*XCHECK, "run", "case.yaml"], stderr=theirs, **options),
    ):
        os.close(theirs)
        shown = b""
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:  # Linux raises at the end.
            while chunk := terminal.read(4096):
                shown += chunk
        assert piped.stderr.read() == b""
    assert b"case.yaml" in shown
