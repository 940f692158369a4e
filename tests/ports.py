"""Small PyTorch models written as one function, for tests of the engine."""

import numpy as np
import torch
from torch import nn

import xcheck


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs, **named):
        return self.function(self, *inputs, **named)


def net(function, **parts):
    return Net(function, **parts).eval()


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def compare(reference, port, *inputs, **options):
    return xcheck.compare(reference, port, *inputs, **{"weights": "copy", **options})


def compare_code(reference, port, parts, *inputs, **options):
    """Two functions over their own copies of the same layers."""
    torch.manual_seed(0)
    return compare(net(reference, **parts()), net(port, **parts()), *inputs, **options)


def assert_clean(report):
    assert report.verdict == "equivalent", str(report)


def only(report):
    assert len(report.findings) == 1 and not report.doubts, str(report)
    return report.findings[0]


def code_of(finding):
    return finding.code[finding.lines[0]]
