"""The small EfficientNetV2 in PyTorch."""

import torch
import torch.nn.functional as F
from torch import nn

BN_EPS = 1e-3


def same_padding(size, kernel, stride):
    total = max(kernel - (size % stride or stride), 0)
    return total // 2, total - total // 2


class ConvNorm(nn.Module):
    def __init__(self, c_in, c_out, kernel=1, stride=1, groups=1):
        super().__init__()
        self.kernel, self.stride = kernel, stride
        self.conv = nn.Conv2d(c_in, c_out, kernel, stride, groups=groups, bias=False)
        self.bn = nn.BatchNorm2d(c_out, eps=BN_EPS)

    def forward(self, x):
        top, bottom = same_padding(x.size(2), self.kernel, self.stride)
        left, right = same_padding(x.size(3), self.kernel, self.stride)
        x = F.pad(x, (left, right, top, bottom))
        x = self.conv(x)
        return self.bn(x)


class SqueezeExcite(nn.Module):
    def __init__(self, channels, squeezed):
        super().__init__()
        self.fc1 = nn.Conv2d(channels, squeezed, 1)
        self.fc2 = nn.Conv2d(squeezed, channels, 1)

    def forward(self, x):
        scale = F.adaptive_avg_pool2d(x, 1)
        scale = F.silu(self.fc1(scale))
        return x * torch.sigmoid(self.fc2(scale))


class PlainBlock(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.project = ConvNorm(channels, channels, 3)

    def forward(self, x):
        return x + F.silu(self.project(x))


class FusedBlock(nn.Module):
    def __init__(self, c_in, c_out, stride, ratio=2):
        super().__init__()
        self.has_skip = stride == 1 and c_in == c_out
        self.expand = ConvNorm(c_in, c_in * ratio, 3, stride)
        self.project = ConvNorm(c_in * ratio, c_out)

    def forward(self, x):
        out = self.project(F.silu(self.expand(x)))
        return out + x if self.has_skip else out


class InvertedBlock(nn.Module):
    def __init__(self, c_in, c_out, stride, ratio=3):
        super().__init__()
        hidden = c_in * ratio
        self.has_skip = stride == 1 and c_in == c_out
        self.expand = ConvNorm(c_in, hidden)
        self.depthwise = ConvNorm(hidden, hidden, 5, stride, groups=hidden)
        self.se = SqueezeExcite(hidden, c_in // 4)
        self.project = ConvNorm(hidden, c_out)

    def forward(self, x):
        h = F.silu(self.expand(x))
        h = F.silu(self.depthwise(h))
        h = self.se(h)
        h = self.project(h)
        return h + x if self.has_skip else h


class EfficientNet(nn.Module):
    def __init__(self, num_classes=7):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1), persistent=False)
        self.stem = ConvNorm(3, 8, 3, 2)
        self.blocks = nn.Sequential(
            PlainBlock(8),
            FusedBlock(8, 16, 2),
            FusedBlock(16, 16, 1),
            InvertedBlock(16, 24, 2),
            InvertedBlock(24, 24, 1),
        )
        self.head_conv = nn.Conv2d(24, 64, 1, bias=False)
        self.head_bn = nn.BatchNorm2d(64, eps=BN_EPS)
        self.classifier = nn.Linear(64, num_classes)

    def forward(self, pixels):
        x = (pixels / 255 - self.mean) / self.std
        x = F.silu(self.stem(x))
        x = self.blocks(x)
        x = F.silu(self.head_bn(self.head_conv(x)))
        pooled = x.mean((2, 3))
        pooled = F.dropout(pooled, 0.2, self.training)
        return F.softmax(self.classifier(pooled), dim=1)


def build():
    torch.manual_seed(0)
    return EfficientNet().eval()
