import numpy as np
import torch
from torch import nn


def inputs():
    return np.random.default_rng().standard_normal((5, 3))


def build():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4, eps=1e-5), nn.Hardsigmoid(), nn.Linear(4, 2))


def make_step(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
