"""What an output option may replace."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import xcheck
from xcheck import checks
from xcheck.case import load
from xcheck.cli import main
from xcheck.outputs.kinds import LEDGER, REPORT
from xcheck.outputs.writing import Output
from xcheck.report.jsonfile import to_json
from xcheck.report.ledger import Ledger

CODE = """
    import numpy as np
    import helper

    WEIGHTS = "checkpoints/best.bin"

    def plain(x, y=0):
        return np.tanh(x) + y

    def first(x, y=0):
        return np.tanh(x)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, write, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    write("model.py", CODE)
    write("helper.py", "")
    write("checkpoints/best.bin", "weights")
    write("notes.json", '{"format": 1, "cases": ["mine"]}')
    write("case.yaml", "reference: model.py:plain\nport: model.py:plain\ninputs: x.npy")
    write("bad.yaml", "inputs: {x: {file: x.npy}}\nmodel: [no_such_layer]")
    np.save("x.npy", np.random.default_rng(0).normal(size=(4, 4)))
    os.symlink("model.py", "soft.json")
    os.link("x.npy", "hard.json")


def command(line):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    return result.exit_code, result.output


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run case.yaml --json notes.json", "no earlier JSON report"),
        ("run case.yaml --html notes.json", "no earlier HTML report"),
        ("run case.yaml --export notes.json", "no earlier export"),
        ("run case.yaml --watch --json notes.json", "no earlier"),
        ("attribute case.yaml --json notes.json", "no earlier"),
        ("verify case.yaml --json notes.json", "no earlier"),
        ("ledger case.yaml --json notes.json", "no earlier ledger"),
        ("run case.yaml --force --export model.py", "the case reads it"),
        ("run . --force --html case.yaml", "the case reads it"),
        ("run bad.yaml --force --json x.npy", "the case reads it"),
        ("run case.yaml --force --json soft.json", "the case reads it"),
        ("run case.yaml --force --json hard.json", "the case reads it"),
        ("run case.yaml --json helper.py", "the case reads it"),
        ("run case.yaml --force --export checkpoints/best.bin", "model.py names it"),
        ("compare model.py:plain model.py:plain --inputs x.npy --force --json x.npy", "the case reads it"),
        ("run case.yaml --json new --export ./new", "name the same file"),
        ("run case.yaml --json absent/new", "does not exist"),
        ("run case.yaml --export /dev/null", "needs a file"),
        ("run case.yaml --json one --json two", "--json takes one value"),
    ],
)
def test_a_refusal_comes_before_any_work(line, words):
    before = contents()
    status, output = command(line)
    assert status == 2 and words in output and "equivalent" not in output
    assert contents() == before


def test_earlier_reports_and_empty_files_are_replaced():
    Path("page").touch()
    Path("real").touch(0o600)
    os.symlink("real", "report")
    for case in ("bad.yaml", "absent.yaml"):
        command(f"run {case} --json report --html page")
        assert json.loads(Path("real").read_text())["cases"][0]["path"] == case
        assert case in Path("page").read_text()
    assert Path("report").is_symlink() and Path("real").stat().st_mode & 0o777 == 0o600
    assert "no earlier" in command("run bad.yaml --html report")[1]
    assert "no earlier" in command("ledger bad.yaml --json report")[1]
    command("run bad.yaml --json notes.json --force")
    assert "verdict" in Path("notes.json").read_text()


def test_a_ledger_replaces_a_ledger():
    for path in ('a "quoted" case', "another"):
        Output(Path("ledger"), LEDGER).write(to_json([Ledger(path=path)]))
    assert "another" in Path("ledger").read_text()


def test_a_write_that_fails_leaves_the_earlier_report(monkeypatch):
    command("run bad.yaml --json report")
    before = contents()

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    status, output = command("run absent.yaml --json report")
    assert status == 2 and "No space left" in output and contents() == before


def test_a_file_that_appears_during_the_check_is_kept():
    (output := Output(Path("report"), REPORT)).require()
    Path("report").write_text("mine")
    with pytest.raises(xcheck.XcheckError, match="no earlier"):
        output.write("{}")


def test_update_replaces_only_a_baseline(write):
    mine = write("baselines/case.json", '{"accuracy": 0.9}')
    status, output = command("record case.yaml --update")
    assert status == 2 and "no earlier baseline" in output and "accuracy" in mine.read_text()
    assert command("record case.yaml --update --force")[0] == 0
    assert "the case reads it" in command("verify case.yaml --force --json baselines/case.json")[1]


def test_repeated_inputs_are_further_arguments():
    status, output = command("compare model.py:plain model.py:first --inputs x.npy --inputs x.npy")
    assert status == 1 and "diverged" in output
    np.savez("named.npz", x=np.eye(2), y=np.eye(2))
    status, output = command("compare model.py:plain model.py:first --inputs named.npz --inputs named.npz")
    assert status == 2 and "`x` is given twice" in output


def test_running_out_of_memory_is_a_message(monkeypatch):
    def huge(*_, **__):
        return np.empty(1 << 60, np.uint8)

    monkeypatch.setattr(checks, "start_workers", huge)
    monkeypatch.setattr("xcheck.api.report_on", huge)
    with pytest.raises(xcheck.XcheckError, match="ran out of memory"):
        xcheck.compare(np.tanh, np.tanh, np.eye(2))
    outputs = [command("run case.yaml --json report")]
    assert "ran out of memory" in Path("report").read_text()
    monkeypatch.setattr(load, "load_case", huge)
    outputs += [command(f"{name} case.yaml") for name in ("run", "record", "ledger")]
    for status, output in outputs:
        assert status == 2 and "ran out of memory" in output and "Traceback" not in output
