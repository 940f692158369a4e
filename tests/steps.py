"""Small PyTorch training steps that differ in one part, for tests of the training comparison."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import xcheck
from ports import net, normal

X, Y = normal(8, 6), np.arange(8) % 3


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 12), *middle, nn.Tanh(), nn.Linear(12, 3))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def adam(model):
    return torch.optim.Adam(model.parameters(), 1e-2)


def scheduled(optimizer_of, factor_of):
    def scheduled_of(model):
        optimizer = optimizer_of(model)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor_of)
        optimizer.register_step_post_hook(lambda *_: schedule.step())
        return optimizer

    return scheduled_of


def entropy(model, x, y, step):
    return F.cross_entropy(model(x), y)


def stepping(loss_of=entropy, optimizer_of=sgd, *, clears=True):
    def make_step(model):
        optimizer, counter = optimizer_of(model), iter(range(10_000))

        def step(x, y):
            model.train()
            if clears:
                optimizer.zero_grad()
            loss = loss_of(model, x, y, next(counter))
            loss.backward()
            optimizer.step()
            return loss.item()

        return step

    return make_step


def averaging(make_step, share):
    def make_averaging(model):
        step = make_step(model)

        def averaged(x, y):
            loss = step(x, y)
            with torch.no_grad():
                model.slow.weight.lerp_(model.fast.weight, share)
            return loss

        return averaged

    return make_averaging


def with_average():
    torch.manual_seed(0)
    return [net(lambda m, x: m.fast(x), fast=nn.Linear(6, 3), slow=nn.Linear(6, 3)) for _ in range(2)]


def train(first, second, models=None, x=X, y=Y, **options):
    models = models or (mlp(), mlp())
    options = {"weights": "copy", "steps": 5, **options}
    return xcheck.compare(*(model.eval() for model in models), x, step=(first, second), targets=y, **options)


def when(finding):
    return finding.step, finding.phase, finding.cause
