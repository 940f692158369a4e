"""The files: what is in them, and what happens when they or the case are not as they were."""

import errno
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from xcheck.baselines import files, jobs
from xcheck.baselines.encoding import Reader, Writer
from xcheck.case.load import load_case
from xcheck.cli import main
from xcheck.tape.protocol import Inputs

CASE = "reference: model.py:layer\ninputs: x.npy\n"
MODEL = """
    import numpy as np

    def layer(x):
        return np.tanh(np.concatenate([x.T, x.T[::-1]]) @ x).sum(0)
"""


@pytest.fixture
def recorded(bench):
    bench.write("model.py", MODEL)
    np.save(bench.folder / "x.npy", np.random.default_rng(0).standard_normal((4, 5)))
    bench.record(CASE)
    return bench


def tensors_of(bench):
    [file] = bench.baselines.glob("*.safetensors")
    return file


def test_it_is_small_repeatable_and_free_of_paths(recorded):
    before = recorded.contents()
    assert len(before) == 2 and sum(map(len, before.values())) < 8000
    assert not any(str(recorded.folder.parent).encode() in content for content in before.values())
    recorded.record(update=True)
    assert recorded.contents() == before


def test_only_update_replaces(recorded):
    before = recorded.contents()
    recorded.edit("model.py", "tanh", "sin")
    assert "--update" in recorded.try_record().error
    assert recorded.contents() == before
    recorded.record(update=True)
    assert len(recorded.contents()) == 2 and recorded.verify().verdict == "equivalent"


def flipped(content):
    return content[:-1] + bytes([content[-1] ^ 1])


@pytest.mark.parametrize(
    ("which", "damage", "words"),
    [
        ("json", lambda x: x[: len(x) // 2], "truncated"),
        ("json", lambda x: b"", "truncated"),
        ("json", lambda x: x.replace(b'"cpu"', b'"gpu"'), "edited"),
        ("json", lambda x: x.replace(b'"cpu"', b"cpu"), "edited"),
        ("json", lambda x: x.replace(b'"format": 2', b'"format": 3'), "newer format 3"),
        ("json", lambda x: b"[]", "no baseline"),
        ("json", None, "missing"),
        ("tensors", lambda x: x[:-8], "truncated"),
        ("tensors", flipped, "edited"),
        ("tensors", None, "missing"),
    ],
)
def test_damage_is_named(recorded, which, damage, words):
    file = recorded.file if which == "json" else tensors_of(recorded)
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    report = recorded.verify()
    assert report.exit_status == 2 and words in report.error.replace(str(recorded.folder), "")
    recorded.record(update=True, force=words == "no baseline")
    assert recorded.verify().verdict == "equivalent"


def test_line_endings_and_layout_are_no_damage(recorded):
    text = json.dumps(json.loads(recorded.file.read_text()), indent=4)
    recorded.file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert recorded.verify().verdict == "equivalent"


def test_a_changed_case_is_named(recorded):
    respelt = "# Now with a comment.\ninputs: 'x.npy'\nreference: {model: model.py:layer}\ndescription: a"
    assert recorded.verify(respelt).verdict == "equivalent"
    assert "has changed" in (error := recorded.verify(CASE.replace(":layer", ":other")).error)
    assert "`reference`" in error
    np.save(recorded.folder / "x.npy", np.ones((4, 5)))
    assert "`inputs`" in recorded.verify(CASE).error


def test_cases_of_one_name_keep_apart_and_a_checkout_can_move(recorded, pool, tmp_path_factory):
    shutil.copytree(
        recorded.folder, other := recorded.folder / "other", ignore=shutil.ignore_patterns("base*")
    )
    recorded.edit("other/model.py", "tanh", "sin")
    assert (
        jobs.record(load_case(str(other / "case.yaml")), pool, recorded.baselines, update=False).error is None
    )
    moved = shutil.copytree(recorded.folder, tmp_path_factory.mktemp("moved") / "deeper")
    for folder in (moved, moved / "other"):
        assert (
            jobs.verify(load_case(str(folder / "case.yaml")), pool, moved / "baselines").verdict
            == "equivalent"
        )
    assert jobs.verify(recorded.load(), pool, moved / "baselines").verdict == "equivalent"


@pytest.mark.parametrize("writes", [0, 1, 2])
def test_a_full_disk_leaves_the_earlier_baseline(recorded, monkeypatch, writes):
    before, left = recorded.contents(), iter(range(writes))

    def fsync(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    recorded.edit("model.py", "tanh", "sin")
    monkeypatch.setattr(os, "fsync", fsync)
    assert "No space left" in recorded.try_record(update=True).error
    assert recorded.contents() == before


KILLED = """
import os, sys
from pathlib import Path
from xcheck.baselines import files

source, target, left = Path(sys.argv[1]), Path(sys.argv[2]), iter(range(int(sys.argv[3])))
os.fsync = lambda _: next(left, None) is None and os._exit(9)
files.write(target, files.read(source, source.parent), source.parent, update=True)
"""


@pytest.mark.parametrize("writes", [0, 2, 3])
def test_a_killed_writer_leaves_one_baseline_or_the_other(recorded, writes):
    other = shutil.copytree(recorded.baselines, recorded.folder / "earlier") / "case.json"
    recorded.edit("model.py", "tanh", "sin")
    recorded.record(update=True)
    assert subprocess.run([sys.executable, "-c", KILLED, other, recorded.file, str(writes)]).returncode == 9
    assert recorded.verify().verdict == ("diverged" if writes == 3 else "equivalent")
    recorded.record(update=True)
    assert len(recorded.contents()) == 2


def test_writers_and_readers_at_once(recorded):
    first = files.read(recorded.file, recorded.folder)
    recorded.edit("model.py", "tanh", "sin")
    recorded.record(update=True)
    both = first, files.read(recorded.file, recorded.folder)

    def work(turn):
        files.write(recorded.file, both[turn % 2], recorded.folder, update=True)
        return len(files.read(recorded.file, recorded.folder).sides)

    assert list(ThreadPoolExecutor(4).map(work, range(40))) == [1] * 40
    assert len(recorded.contents()) == 2


def test_inputs_keep_their_structure(recorded):
    baseline = files.read(recorded.file, recorded.folder)
    strided = np.arange(12).reshape(3, 4).T
    inputs = Inputs(([1, (2.5, None)], {3: "a", "$list": float("-inf")}), {"x": strided, "on": True})
    writer = Writer(recorded.folder)
    document = writer.baseline(
        replace(baseline, sides={"a": replace(baseline.sides["reference"], inputs=inputs)})
    )
    read = Reader(writer.arrays, recorded.folder).baseline(json.loads(json.dumps(document, allow_nan=False)))
    assert repr(read.sides["a"].inputs) == repr(inputs)


def test_the_commands(recorded, monkeypatch):
    monkeypatch.chdir(recorded.folder)
    assert CliRunner().invoke(main, ["record", "case.yaml"]).exit_code == 2
    done = CliRunner().invoke(main, ["record", "case.yaml", "--baselines", "new/er"])
    assert done.exit_code == 0 and done.output.startswith(
        "recorded: case.yaml; reference in new/er/case.json"
    )
    recorded.edit("model.py", "tanh", "sin")
    assert (
        CliRunner()
        .invoke(main, ["verify", "case.yaml", "--baselines", "new/er", "--json", "r.json"])
        .exit_code
        == 1
    )
    assert json.loads(Path("r.json").read_text())["cases"][0]["findings"][0]["lines"][0] == "model.py:4"
