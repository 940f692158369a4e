"""Stored values stand in only for random draws. All else that the user's code makes is under test."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from xcheck.baselines import jobs
from xcheck.baselines.objects import check_object
from xcheck.case.load import load_case

CASE = "reference: model.py:build\ninputs: model.py:inputs\n"
MODEL = """
    from pathlib import Path

    import numpy as np
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right, self.norm = nn.Linear(8, 12), nn.Linear(8, 12), nn.LayerNorm(12)
            self.register_buffer("rates", 100 ** -torch.linspace(0, 1, 12), persistent=False)

        def forward(self, x, scale):
            h = self.norm(self.left(x).tanh() * self.right(x))
            return {"hidden": h, "waves": (scale * h * self.rates).sin()}

    def build():
        torch.manual_seed(0)
        model = Model()
        # load
        return model.eval()

    def inputs():
        return np.random.default_rng(0).uniform(size=(4, 8)), 2

    def targets():
        return np.linspace(0, 1, 48).reshape(4, 12)

    def make_step(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(x, scale, y):
            optimizer.zero_grad()
            loss = (model(x, scale)["waves"] - y).square().mean()
            loss.backward()
            optimizer.step()
            return loss.item()

        return step
"""
LOADING = "model.load_state_dict(torch.load(Path(__file__).parent / NAME), strict=False)"


def first(report):
    assert report.verdict == "diverged", report
    return f"{report.findings[0].tensor} {report.findings[0].summary}"


def test_each_change_is_named(bench):
    bench.write("model.py", MODEL)
    bench.record(CASE)
    for old, new, words in [
        ("100 **", "500 **", "rates differs in 11 of 12 places"),
        ("size=(4, 8))", "size=(4, 8)) * 255", "input 0 is 255 times the baseline's"),
        ("8)), 2", "8)), 3", "input 1 is 3, and was 2"),
        ('"hidden": h, ', "", "no longer returns the output hidden"),
        ("# load", "nn.init.xavier_normal_(model.left.weight, 3)", "left.weight has another distribution"),
        ("# load", "model.left.reset_parameters()", "though the stream that drew right.weight is the same"),
    ]:
        bench.write("model.py", MODEL.replace(old, new))
        assert words in first(report := bench.verify()) and len(report.findings) == 1, report
    bench.write("model.py", MODEL.replace("left(x).tanh() * self.right", "right(x).tanh() * self.left"))
    assert (report := bench.verify()).verdict == "diverged" and report.findings[0].phase == "forward", report
    bench.write(
        "model.py", MODEL.replace("self.left", "self.gate").replace("# load", "model.right.bias.data *= 2")
    )
    assert first(bench.verify()) == "right.bias is 2 times the baseline's"
    bench.write("model.py", MODEL.replace("manual_seed(0)", "manual_seed(1)").replace("rng(0)", "rng(1)"))
    assert (report := bench.verify()).verdict == "equivalent", report


def test_targets_are_under_test(bench):
    bench.write("model.py", MODEL)
    side = "{model: model.py:build, step: model.py:make_step}"
    bench.record(CASE.replace("model.py:build", side) + "targets: model.py:targets\nsteps: 2")
    assert (report := bench.verify()).verdict == "equivalent", report
    bench.edit("model.py", "linspace(0, 1, 48)", "linspace(1, 2, 48)")
    assert first(bench.verify()) == "target 0 is 1 times the baseline's, plus 1"


def test_constants_that_were_varied_are_under_test(bench):
    bench.write("model.py", MODEL)
    bench.record(CASE + "port: model.py:build\nweights: copy")
    assert (report := bench.verify()).verdict == "equivalent", report
    bench.edit("model.py", "# load", "nn.init.constant_(model.norm.bias, 0.01)")
    assert first(bench.verify()) == "norm.bias is all 0.01; the baseline's is all 0"


@pytest.mark.parametrize(
    ("parts", "seed", "steps", "verdict"),
    [
        (["best.pt"], "torch.manual_seed(0)", 0, "diverged"),
        (["best", ".pt"], "torch.manual_seed(0)", 0, "inconclusive"),
        ([".f", "ar/best.pt"], "torch.seed()", 0, "inconclusive"),
        ([".f", "ar/best.pt"], "torch.manual_seed(0)", 100, "diverged"),
    ],
    ids=["named", "nearby", "unseeded", "trained"],
)
def test_a_whole_checkpoint_that_stops_loading(bench, parts, seed, steps, verdict):
    torch.manual_seed(5)
    layers = nn.ModuleDict({"left": nn.Linear(8, 12), "right": nn.Linear(8, 12)})
    optimizer = torch.optim.Adam(layers.parameters(), 1e-2)
    for x in torch.randn(steps, 16, 8):
        optimizer.zero_grad()
        (layers.left(x).tanh() * layers.right(x) - 3 * x[:, :1]).square().mean().backward()
        optimizer.step()
    torch.save(layers.state_dict(), bench.write("".join(parts), ""))
    code = MODEL.replace("# load", LOADING.replace("NAME", f"''.join({parts})")).replace(
        "torch.manual_seed(0)", seed
    )
    bench.write("model.py", code)
    bench.record(CASE)
    assert bench.verify().verdict == "equivalent"
    bench.edit("model.py", "model.load_state_dict", "nn.Sequential(model).load_state_dict")
    assert (report := bench.verify()).verdict == verdict and "weight" in str(report), report


@pytest.mark.parametrize(
    ("old", "new"), [("((5, 3))", "((5, 3)) * 255"), ("nn.Linear(4, 2))", "nn.Linear(4, 2)).apply(shrink)")]
)
def test_a_baseline_of_format_1(pool, tmp_path, old, new):
    folder = shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "kept")
    shrink = "\ndef shrink(layer):\n    for x in layer.parameters(False):\n        x.data /= 10\n"
    (folder / "model.py").write_text((folder / "model.py").read_text().replace(old, new) + shrink)
    assert first(jobs.verify(load_case(str(folder / "model.yaml")), pool, folder / "baselines"))


def test_the_fixture_tests_its_inputs_and_weights(tmp_path):
    def check(seed, scale=1, **options):
        torch.manual_seed(seed)
        model, x = nn.Linear(8, 3), scale * np.random.default_rng(seed).uniform(size=(4, 8))
        return check_object(tmp_path / "model.json", tmp_path, model, x, **options)

    assert check(0, update=True).verdict == check(1).verdict == "equivalent"
    assert first(check(0, scale=255)) == "input 0 is 255 times the baseline's"
    assert "input 0 has another distribution" in first(check(1, scale=255))
