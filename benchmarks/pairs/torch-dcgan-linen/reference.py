"""A conditional image generator: transposed convolutions, a resize and a pixel shuffle."""

import torch
import torch.nn as nn
from data import checkpoint

nz, ngf, nc = 9, 4, 3


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.label = nn.Embedding(4, 5)
        self.main = nn.Sequential(
            nn.Linear(nz + 5, ngf * 4 * 2 * 3),
            nn.Unflatten(1, (ngf * 4, 2, 3)),
            nn.BatchNorm2d(ngf * 4),
            nn.ReLU(True),
            # 2 x 3
            nn.ConvTranspose2d(ngf * 4, ngf * 3, 4, 2, 1, bias=False),
            nn.BatchNorm2d(ngf * 3),
            nn.LeakyReLU(0.2, True),
            # 4 x 6
            nn.ConvTranspose2d(ngf * 3, ngf * 2, 3, 2, 1, 1, bias=False),
            nn.BatchNorm2d(ngf * 2),
            nn.LeakyReLU(0.2, True),
            # 8 x 12
            nn.UpsamplingBilinear2d(scale_factor=2),
            nn.ReflectionPad2d(1),
            nn.Conv2d(ngf * 2, ngf * 2, 3, bias=False),
            nn.InstanceNorm2d(ngf * 2, affine=True),
            nn.Mish(),
            # 16 x 24
            nn.Conv2d(ngf * 2, nc * 4, 3, 1, 1),
            nn.PixelShuffle(2),
            nn.Tanh(),
        )

    def forward(self, noise, labels):
        return self.main(torch.cat([noise, self.label(labels)], 1))


def build():
    netG = Generator()
    netG.load_state_dict({name: torch.from_numpy(array) for name, array in checkpoint().items()})
    return netG.eval()
