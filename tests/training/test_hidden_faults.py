"""What is forgiven or skipped must hide no fault."""

import torch
from torch import nn

from ports import assert_clean, net, only
from steps import Y, averaging, entropy, sgd, stepping, train, with_average
from xcheck.training import later


def penalised(model, x, y, step):
    penalty = 0.01 * sum(p.square().sum() for p in model.fast.parameters()) / 2
    return entropy(model, x, y, step) + penalty - penalty.detach()


def decaying(model):
    return torch.optim.SGD(model.fast.parameters(), 0.05, 0.9, weight_decay=0.01)


def test_decay_in_the_loss_hides_no_wrong_average():
    reference = averaging(stepping(optimizer_of=decaying), 0.01)
    assert_clean(train(reference, averaging(stepping(penalised), 0.01), with_average()))
    assert train(reference, averaging(stepping(penalised), 0.99), with_average()).verdict == "diverged"


def test_decay_in_the_loss_hides_no_weight_that_only_the_port_trains():
    models = [net(lambda m, x: m.fast(m.stem(x)), stem=nn.Linear(6, 6), fast=nn.Linear(6, 3)) for _ in "ab"]
    models[0].stem.requires_grad_(False)
    steps = stepping(optimizer_of=decaying), stepping(penalised)
    assert train(*steps, models).verdict == "diverged"
    models[1].stem.requires_grad_(False)
    assert_clean(train(*steps, models))


def late(model, x, y, step):
    return entropy(model, x, y, step) * (1.5 if step > 2 else 1)


def test_a_suspect_step_that_gets_no_look_is_a_doubt(monkeypatch):
    monkeypatch.setattr(later, "_MOST_LOOKS", 0)
    report = train(stepping(), stepping(late))
    assert report.verdict == "inconclusive" and "steps 3, 4" in report.doubts[0]


def test_an_untied_weight_that_neither_side_trains_hides_no_later_step():
    def model():
        parts = {"table": nn.Embedding(3, 6), "mid": nn.Linear(6, 6), "out": nn.Linear(6, 3, bias=False)}
        return net(lambda m, x: m.out(m.mid(m.table(x)).tanh()), **parts)

    models = model(), model()
    models[0].out.weight = models[0].table.weight
    right, wrong = (stepping(loss_of, lambda model: sgd(model.mid)) for loss_of in (entropy, late))
    tokens = torch.arange(8).flip(0) % 3
    assert_clean(train(right, right, models, x=tokens))
    assert only(train(right, wrong, models, x=tokens)).step == 3


def test_a_probe_that_is_cut_short_is_a_doubt():
    def three_steps_only(model, x, y, step):
        return entropy(model, x, y, step) * (1, 1, 1)[step]

    report = train(stepping(three_steps_only), stepping(three_steps_only), steps=3)
    assert (
        report.verdict == "inconclusive" and "step 3 of the reference raises IndexError" in report.doubts[0]
    )


def test_one_row_at_the_end_of_a_large_table_is_probed():
    def sparing(rows):
        def optimizer_of(model):
            optimizer = torch.optim.SGD(model.parameters(), 0.05)

            @optimizer.register_step_pre_hook
            def spare(*_):
                model.weight.grad[len(model.weight) - rows :] = 0

            return optimizer

        return stepping(optimizer_of=optimizer_of)

    models = nn.Embedding(2000, 8), nn.Embedding(2000, 8)
    assert only(train(sparing(1), sparing(0), models, x=Y)).probe


def test_a_clamp_that_only_a_large_weight_meets():
    def clamped(model):
        optimizer = sgd(model)
        optimizer.register_step_post_hook(lambda *_: model[2].bias.data.clamp_(max=4.6))
        return optimizer

    finding = only(train(stepping(optimizer_of=clamped), stepping()))
    assert finding.tensor == "2.bias" and "clamps" in finding.summary


def by_hand(*, is_lazy=False, has_master=False):
    def make_step(model):
        parameters = list(model.parameters())
        buffers = [torch.zeros_like(p) for p in parameters]
        weights = [p.detach().clone() if has_master else p.data for p in parameters]

        def step(x, y):
            loss = entropy(model, x, y, 0)
            gradients = torch.autograd.grad(loss, parameters)
            for p, weight, buffer, gradient in zip(parameters, weights, buffers, gradients, strict=True):
                rows = gradient.any(1) if is_lazy else slice(None)
                buffer[rows] = 0.9 * buffer[rows] + gradient[rows]
                weight[rows] -= 0.05 * buffer[rows]
                p.data.copy_(weight)
            return loss

        return step

    return make_step


def test_an_optimizer_that_skips_the_rows_without_a_gradient():
    models = nn.Embedding(20, 6), nn.Embedding(20, 6)
    assert only(train(stepping(), by_hand(is_lazy=True), models, x=Y)).probe


def test_master_weights_outside_the_model():
    for steps in (stepping(), by_hand(has_master=True)), (by_hand(has_master=True), stepping()):
        report = train(*steps)
        assert_clean(report)
        assert not report.not_compared


def test_a_gradient_clip_inside_the_model_is_not_idle_because_this_loss_stays_below_it():
    class Clipping(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient.clamp(-0.5, 0.5)

    def model(last):
        return net(lambda m, x: last(m.out(x)), out=nn.Linear(6, 3))

    assert train(stepping(), stepping(), (model(Clipping.apply), model(torch.clone))).verdict == "diverged"


def test_a_gradient_may_be_stopped_in_the_model_or_in_the_loss():
    def model(stop):
        return net(lambda m, x: (m.out(x), stop(m.out(x.flip(0)))), out=nn.Linear(6, 3))

    def loss_of(model, x, y, step):
        student, teacher = model(x)
        return (student - teacher.detach()).square().mean()

    report = train(stepping(loss_of), stepping(loss_of), (model(torch.detach), model(lambda x: x)))
    assert_clean(report)
    assert "reach no parameter that is trained" in report.notes[-1]
