"""The hybrid classifier in PyTorch, in the manner of an image-model library."""

from collections import OrderedDict

import torch
import torch.nn as nn
import torch.nn.functional as F


class LayerNorm2d(nn.Module):
    def __init__(self, num_channels, eps=1e-6):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(num_channels))
        self.bias = nn.Parameter(torch.zeros(num_channels))
        self.eps = eps

    def forward(self, x):
        s, u = torch.var_mean(x, dim=1, unbiased=False, keepdim=True)
        x = (x - u) * torch.rsqrt(s + self.eps)
        return torch.addcmul(self.bias[:, None, None], x, self.weight[:, None, None])


class ConvBlock(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.conv_dw = nn.Conv2d(dim, dim, kernel_size=5, padding=2, groups=dim)
        self.norm = LayerNorm2d(dim)
        self.mlp = nn.Sequential(nn.Conv2d(dim, 3 * dim, 1), nn.GELU(), nn.Conv2d(3 * dim, dim, 1))
        self.gamma = nn.Parameter(1e-6 * torch.ones(1, dim, 1, 1))

    def forward(self, x):
        shortcut = x
        x = self.conv_dw(x)
        x = self.norm(x)
        x = self.mlp(x)
        x = x.mul(self.gamma)
        x += shortcut
        return x


class PatchMerging(nn.Module):
    def __init__(self, dim, out_dim):
        super().__init__()
        self.norm = nn.LayerNorm(4 * dim)
        self.reduction = nn.Linear(4 * dim, out_dim, bias=False)

    def forward(self, x):
        x = x.permute(0, 2, 3, 1)
        x = torch.cat([x[:, row::2, col::2] for col in (0, 1) for row in (0, 1)], -1)
        return self.reduction(self.norm(x))


def partition(x, size):
    return x.unfold(1, size, size).unfold(2, size, size).flatten(4).flatten(0, 2).mT


class WindowAttention(nn.Module):
    def __init__(self, dim, num_heads, size):
        super().__init__()
        self.num_heads, self.scale = num_heads, (dim // num_heads) ** -0.5
        self.qkv = nn.Linear(dim, dim * 3)
        self.proj = nn.Linear(dim, dim)
        self.bias_table = nn.Parameter(torch.zeros((2 * size - 1) ** 2, num_heads))
        coords = torch.cartesian_prod(torch.arange(size), torch.arange(size))
        relative = coords[:, None] - coords[None, :] + size - 1
        self.register_buffer("index", relative[..., 0] * (2 * size - 1) + relative[..., 1], persistent=False)

    def forward(self, x, mask):
        B_, N, C = x.shape
        q, k, v = self.qkv(x).reshape(B_, N, 3, self.num_heads, -1).permute(2, 0, 3, 1, 4).unbind(0)
        attn = (q @ k.transpose(-2, -1)).mul_(self.scale)
        attn += self.bias_table[self.index].permute(2, 0, 1)
        if mask is not None:
            attn = attn + mask.repeat(B_ // len(mask), 1, 1).unsqueeze(1)
        attn = attn.softmax(dim=-1)
        x = (attn @ v).transpose(1, 2).reshape(B_, N, C)
        return self.proj(x)


class SwinBlock(nn.Module):
    def __init__(self, dim, shift, size=3, resolution=6):
        super().__init__()
        self.shift, self.size = shift, size
        self.norm1 = nn.LayerNorm(dim)
        self.attn = WindowAttention(dim, 2, size)
        self.norm2 = nn.LayerNorm(dim)
        self.fc1 = nn.Linear(dim, 2 * dim)
        self.fc2 = nn.Linear(2 * dim, dim)
        mask = None
        if shift:
            band = torch.bucketize(
                torch.arange(resolution), resolution - torch.tensor([size, shift]), right=True
            )
            ids = partition((3 * band[:, None] + band)[None, :, :, None], size)
            mask = (ids != ids.mT) * -100.0
        self.register_buffer("attn_mask", mask, persistent=False)

    def forward(self, x):
        (B, H, W, C), s = x.shape, self.size
        y = self.norm1(x)
        if self.shift:
            y = torch.roll(y, shifts=(-self.shift, -self.shift), dims=(1, 2))
        y = self.attn(partition(y, s), self.attn_mask)
        y = y.view(B, H // s, W // s, s, s, C).permute(0, 1, 3, 2, 4, 5).reshape(B, H, W, C)
        if self.shift:
            y = torch.roll(y, shifts=(self.shift, self.shift), dims=(1, 2))
        x = x + y
        return x + self.fc2(F.gelu(self.fc1(self.norm2(x))))


class Net(nn.Module):
    def __init__(self, num_classes=7, drop_rate=0.1):
        super().__init__()
        self.drop_rate = drop_rate
        self.stem = nn.Sequential(OrderedDict(conv=nn.Conv2d(3, 10, 2, stride=2), norm=LayerNorm2d(10)))
        self.stage1 = ConvBlock(10)
        self.downsample = PatchMerging(10, 16)
        self.stage2 = nn.Sequential(*[SwinBlock(16, shift=i % 2) for i in range(2)])
        self.norm = nn.LayerNorm(16)
        self.head = nn.Linear(16, num_classes)

    def forward(self, x):
        x = self.stage2(self.downsample(self.stage1(self.stem(x))))
        x = F.adaptive_avg_pool2d(self.norm(x).permute(0, 3, 1, 2), 1).flatten(1)
        x = F.dropout(x, self.drop_rate, training=self.training)
        return self.head(x)


def build():
    torch.manual_seed(0)
    return Net().eval()
