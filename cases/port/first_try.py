"""The paper's model in PyTorch, line by line. Every shape is right, and the output is wrong."""

from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, stride=2, padding=1)
        self.norm = nn.BatchNorm2d(8)
        self.logits = nn.Linear(8 * 8 * 8, 10)

    def forward(self, image):
        x = self.conv(image)
        x = self.norm(x).relu()
        x = x.flatten(1)
        return self.logits(x)


def build():
    return Classifier().eval()
