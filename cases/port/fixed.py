"""The paper's model in PyTorch, with the three fixes."""

import torch.nn.functional as F
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, stride=2)
        self.norm = nn.BatchNorm2d(8, eps=1e-3)
        self.logits = nn.Linear(8 * 8 * 8, 10)

    def forward(self, image):
        x = self.conv(F.pad(image, (0, 1, 0, 1)))
        x = self.norm(x).relu()
        x = x.permute(0, 2, 3, 1).flatten(1)
        return self.logits(x)


def build():
    return Classifier().eval()
