"""Baselines of every format verify for good. Never record the ones in `format1` or `format2` again."""

import shutil
from pathlib import Path

import pytest

from xcheck.baselines import jobs
from xcheck.case.load import load_case

HERE = Path(__file__).parent


@pytest.fixture(params=["format1", "format2"])
def kept(request):
    return HERE / request.param


def verified_after(pool, kept, tmp_path, old, new):
    folder = shutil.copytree(kept, tmp_path / "kept")
    (folder / "model.py").write_text((kept / "model.py").read_text().replace(old, new))
    return jobs.verify(load_case(str(folder / "model.yaml")), pool, folder / "baselines")


@pytest.mark.parametrize("name", ["spec", "model"])
def test_it_still_verifies(pool, kept, name):
    report = jobs.verify(load_case(str(kept / f"{name}.yaml")), pool, kept / "baselines")
    assert report.verdict == "equivalent", report
    assert not any("gradients in" in words for words in report.not_compared), report


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        ("nn.Hardsigmoid()", "nn.Sigmoid()", ("forward", "activation-function")),
        ("eps=1e-5", "eps=1e-5, momentum=0.3", ("state", "norm-momentum")),
        ("lr=0.1", "lr=0.1, maximize=True", ("update", None)),
    ],
)
def test_it_still_shows_a_change(pool, kept, tmp_path, old, new, found):
    first = verified_after(pool, kept, tmp_path, old, new).findings[0]
    assert first.phase == found[0] and found[1] in (None, first.cause)


def test_stored_probes_are_still_recognised(pool, tmp_path):
    clipped = "nn.Sequential(nn.Linear(3, 4), nn.Hardtanh(-20, 20))"
    report = verified_after(pool, HERE / "format2", tmp_path, "nn.Linear(3, 4)", clipped)
    assert report.verdict == "diverged" and report.findings[0].probe, report
