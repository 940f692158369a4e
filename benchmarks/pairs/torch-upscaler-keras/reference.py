"""A network of stock PyTorch layers that restyles an image at twice its size."""

import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm


def stage(c_in, c_out, kernel, stride):
    return nn.Sequential(
        nn.ReflectionPad2d(kernel // 2),
        nn.Conv2d(c_in, c_out, kernel, stride, bias=False),
        nn.InstanceNorm2d(c_out, affine=True),
        nn.PReLU(c_out),
    )


class Upscaler(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(stage(3, 6, 5, 1), stage(6, 10, 3, 2))
        self.body = nn.Sequential(
            weight_norm(nn.Conv2d(10, 14, 3, padding=1)),
            nn.ReLU(inplace=True),
            weight_norm(nn.Conv2d(14, 10, 3, padding=1)),
        )
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d((3, 4)), nn.Conv2d(10, 10, 1), nn.Sigmoid(), nn.Upsample(scale_factor=2)
        )
        self.decode = nn.Sequential(
            nn.Conv2d(10, 20, 3, padding=1),
            nn.PixelShuffle(2),
            nn.PReLU(),
            nn.Upsample(scale_factor=2),
            nn.Conv2d(5, 3, 3, padding=1, padding_mode="reflect"),
            nn.Tanh(),
        )
        self.enlarge = nn.Upsample(scale_factor=2, mode="bilinear")

    def forward(self, image):
        x = self.encode(image)
        x = x + 0.2 * self.body(x)
        return self.decode(x * self.gate(x)) + self.enlarge(image)


def build():
    torch.manual_seed(0)
    model = Upscaler()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()
