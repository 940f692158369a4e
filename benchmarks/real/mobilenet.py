"""MobileNetV2 in PyTorch, written after the paper, to be checked against keras.applications."""

import torch.nn.functional as F
from torch import nn

STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


class ConvNorm(nn.Module):
    def __init__(self, c_in, c_out, kernel=1, stride=1, groups=1, act=F.relu6):
        super().__init__()
        self.conv = nn.Conv2d(
            c_in, c_out, kernel, stride, kernel // 2 * (stride == 1), groups=groups, bias=False
        )
        self.norm = nn.BatchNorm2d(c_out, eps=1e-3)
        self.act = act

    def forward(self, x):
        if self.conv.stride[0] == 2:
            x = F.pad(x, (0, 1, 0, 1))
        return self.act(self.norm(self.conv(x)))


class Bottleneck(nn.Module):
    def __init__(self, c_in, c_out, expansion, stride):
        super().__init__()
        hidden = c_in * expansion
        self.expand = ConvNorm(c_in, hidden) if expansion > 1 else nn.Identity()
        self.depthwise = ConvNorm(hidden, hidden, 3, stride, hidden)
        self.project = ConvNorm(hidden, c_out, act=lambda x: x)

    def forward(self, x):
        y = self.project(self.depthwise(self.expand(x)))
        return x + y if x.shape == y.shape else y


def build():
    layers, width = [ConvNorm(3, 32, 3, 2)], 32
    for expansion, c_out, count, stride in STAGES:
        for at in range(count):
            layers.append(Bottleneck(width, c_out, expansion, 1 if at else stride))
            width = c_out
    head = [
        ConvNorm(width, 1280),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(1280, 1000),
        nn.Softmax(1),
    ]
    return nn.Sequential(*layers, *head).eval()
