"""ResNet-18 with random weights, exported to ONNX as it is, with one epsilon changed, and folded."""

import onnx
import torch
from torch import nn


def conv_norm(c_in, c_out, kernel, stride):
    return nn.Sequential(
        nn.Conv2d(c_in, c_out, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(c_out)
    )


class Block(nn.Module):
    def __init__(self, c_in, c_out):
        super().__init__()
        stride = c_out // c_in
        self.first, self.second = conv_norm(c_in, c_out, 3, stride), conv_norm(c_out, c_out, 3, 1)
        self.shortcut = conv_norm(c_in, c_out, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


def build():
    torch.manual_seed(0)
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [conv_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]
    model = nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        nn.init.uniform_(norm.weight, 0.5, 1.5)
        nn.init.normal_(norm.bias, std=0.2)
        norm.momentum = 1.0
    model(torch.randn(2, 3, 224, 224))  # Statistics that suit the weights, as after training.
    return model.eval()


def export(folder):
    """Returns the name of the changed node."""
    model, x = build(), (torch.randn(1, 3, 224, 224),)
    for name, fold in (("plain", False), ("folded", True)):
        torch.onnx.export(model, x, folder / f"{name}.onnx", dynamo=False, do_constant_folding=fold)
    changed = onnx.load(folder / "plain.onnx")
    node = [node for node in changed.graph.node if node.op_type == "BatchNormalization"][11]
    next(attribute for attribute in node.attribute if attribute.name == "epsilon").f = 1e-3
    onnx.save(changed, folder / "changed.onnx")
    return node.name
