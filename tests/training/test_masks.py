import keras
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from flax import nnx
from torch import nn
from torch.utils.checkpoint import checkpoint

import xcheck
from other_steps import Flax, flax_stepping, in_keras
from ports import assert_clean, code_of, compare, net, normal, only
from steps import X, Y, mlp, stepping, train, when


class ByHand(nn.Module):
    def __init__(self, keep, scale):
        super().__init__()
        self.keep, self.scale = keep, scale

    def forward(self, x):
        return x.masked_fill(torch.rand_like(x) > self.keep, 0) * self.scale if self.training else x


def with_dropout(port, reference=None, **options):
    return train(stepping(), stepping(), (mlp(reference or nn.Dropout(0.25)), mlp(port)), **options)


@pytest.mark.parametrize("port", [nn.Dropout(0.25), ByHand(0.75, 1 / 0.75)])
def test_the_same_dropout_is_equivalent(port):
    assert_clean(with_dropout(port))


@pytest.mark.parametrize("port", [nn.Dropout(0.26), ByHand(0.25, 1 / 0.75), ByHand(0.75, 1)])
def test_another_rate_or_scale(port):
    finding = only(with_dropout(port))
    assert when(finding) == (0, "forward", "dropout-rate") and finding.tensor == "1"


def test_dropout_on_one_side():
    assert when(only(with_dropout(nn.Identity()))) == (0, "forward", "train-mode")


def test_a_mask_that_is_shared_along_an_axis():
    x = normal(4, 6, 5)
    models = [nn.Sequential(nn.Conv1d(6, 4, 1), drop) for drop in (nn.Dropout(0.3), nn.Dropout1d(0.3))]
    assert only(compare(*models, x)).cause == only(compare(*models[::-1], x)).cause == "dropout-sharing"


def test_a_fault_behind_dropout_is_found():
    models = [
        mlp(nn.Dropout(0.2), nn.GELU(form), nn.Linear(12, 12), nn.Dropout(0.5)) for form in ("none", "tanh")
    ]
    assert only(train(stepping(), stepping(), models)).cause == "gelu-approximation"


def test_masks_pair_by_value_when_the_calls_are_in_another_order():
    def first(model, x, y, step):
        return F.mse_loss(model(x), model(x.flip(0)).detach())

    def second(model, x, y, step):
        target = model(x.flip(0)).detach()
        return F.mse_loss(model(x), target)

    assert_clean(train(stepping(first), stepping(second), (mlp(nn.Dropout(0.5)), mlp(nn.Dropout(0.5)))))


def test_a_later_step_of_a_random_model_is_searched_for():
    def weighted(last):
        return stepping(lambda model, x, y, step: F.cross_entropy(model(x), y) * (1 + 0.3 * min(step, last)))

    models = mlp(nn.Dropout(0.5)), mlp(nn.Dropout(0.5))
    finding = only(train(weighted(3), weighted(9), models, steps=9))
    assert (finding.step, finding.phase) == (4, "loss")


def test_other_randomness_is_inconclusive_at_its_line():
    def noisy():
        return net(lambda m, x: m.out(x + torch.randn_like(x) if m.training else x), out=nn.Linear(6, 3))

    def port(model, x, y, step):
        torch.rand(1)
        return F.cross_entropy(model(x), y)

    report = train(stepping(), stepping(port), (noisy(), noisy()))
    assert report.verdict == "inconclusive" and "test_masks.py:" in report.doubts[0], str(report)


@pytest.mark.parametrize(("build", "make_step"), [(Flax, flax_stepping()), (in_keras, "train_on_batch")])
def test_masks_cross_frameworks(build, make_step):
    def check(rate):
        steps = stepping(), make_step
        reference = mlp(nn.Dropout(0.25)).eval()
        return xcheck.compare(reference, build(rate), X, step=steps, targets=Y, steps=3, weights="copy")

    assert_clean(check(0.25))
    assert when(only(check(0.75))) == (0, "forward", "dropout-rate")


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_a_python_value_that_tracing_froze(rate):
    def frozen(model):
        optimizer, count = keras.optimizers.SGD(0.05, momentum=0.9), [0]

        @tf.function
        def traced(x, y):
            with tf.GradientTape() as tape:
                terms = tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True))
                loss = tf.reduce_mean(terms) / (1 + count[0])
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            return loss

        def step(x, y):
            loss = traced(x, y)
            count[0] += 1
            return loss

        return step

    annealed = stepping(lambda model, x, y, step: F.cross_entropy(model(x), y) / (1 + step))
    report = xcheck.compare(
        mlp(nn.Dropout(rate)).eval(),
        in_keras(rate),
        X,
        step=(annealed, frozen),
        targets=Y,
        steps=3,
        weights="copy",
    )
    finding = only(report)
    assert when(finding) == (1, "loss", "compiled-step") and "tape.gradient" in code_of(finding)


@pytest.mark.parametrize(
    ("weight_of", "rngs_of", "found"),
    [
        (lambda count: 1 / (1 + count), lambda count: None, (1, "loss", "compiled-step")),
        (lambda count: 1, nnx.Rngs, (1, "forward", "repeated-draw")),
    ],
)
def test_a_python_value_that_jit_froze_beside_dropout(weight_of, rngs_of, found):
    reference = stepping(lambda model, x, y, step: F.cross_entropy(model(x), y) * weight_of(step))
    steps = reference, flax_stepping(weight_of=weight_of, rngs_of=rngs_of)
    models = mlp(nn.Dropout(0.5)).eval(), Flax(0.5)
    assert when(only(xcheck.compare(*models, X, step=steps, targets=Y, steps=3, weights="copy"))) == found


@pytest.mark.parametrize("port", [nn.Dropout(0.5), ByHand(0.5, 2)])
def test_a_loss_that_differs_in_one_step_only(port):
    odd = stepping(lambda model, x, y, step: F.cross_entropy(model(x), y) * (1.1 if step == 2 else 1))
    finding = only(train(stepping(), odd, (mlp(nn.Dropout(0.5)), mlp(port))))
    assert (finding.step, finding.phase) == (2, "loss")


def test_a_term_that_only_two_different_masks_give():
    def ramped(length):
        def loss_of(model, x, y, step):
            first, second = model(x), model(x)
            return F.cross_entropy(first, y) + min(step / length, 1) * F.mse_loss(first, second)

        return stepping(loss_of)

    finding = only(train(ramped(2), ramped(3), (mlp(nn.Dropout()), mlp(nn.Dropout()))))
    assert (finding.step, finding.phase) == (1, "loss")


def test_a_returned_loss_beside_dropout():
    def doubled(model):
        step = stepping()(model)
        return lambda x, y: 2 * step(x, y)

    assert when(only(train(stepping(), doubled, (mlp(nn.Dropout()), mlp(nn.Dropout()))))) == (0, "loss", None)


def test_masks_of_both_senses_in_one_model():
    def model():
        def forward(m, x):
            x = m.first(x)
            if m.training:
                x = x * (torch.rand_like(x) < 0.9) * (torch.rand_like(x) >= 0.6)
                x = x.masked_fill(torch.full_like(x, 0.2).bernoulli().bool(), 0)
            return m.last(F.dropout(x.tanh(), 0.7, m.training))

        return net(forward, first=nn.Linear(6, 12), last=nn.Linear(12, 3))

    report = train(stepping(), stepping(), (model(), model()))
    assert_clean(report)
    assert not report.not_compared and max(report.drifts[0].weights) < 1e-6


def test_dropout_inside_fused_and_recomputed_layers():
    def model():
        def forward(m, x):
            x = m.rnn(x[:, None].expand(-1, 2, -1))[0]
            return m.out(checkpoint(m.block, x, use_reentrant=False)[:, -1])

        block = nn.TransformerEncoderLayer(4, 2, 8, 0.2, batch_first=True)
        return net(forward, rnn=nn.GRU(6, 4, 2, dropout=0.3), block=block, out=nn.Linear(4, 3))

    def shifted(model):
        torch.rand(1)
        return stepping()(model)

    assert_clean(train(stepping(), shifted, (model(), model()), steps=2))


class Repeating(nn.Module):
    def forward(self, x):
        kept = torch.rand(x.shape, generator=torch.Generator().manual_seed(1)) < 0.5
        return x * kept * 2 if self.training else x


def test_the_same_mask_in_every_step_or_in_two_layers():
    assert when(only(with_dropout(Repeating(), nn.Dropout(0.5)))) == (1, "forward", "repeated-draw")
    models = [mlp(kind(), nn.Linear(12, 12), kind()) for kind in (nn.Dropout, Repeating)]
    finding = only(train(stepping(), stepping(), models))
    assert when(finding) == (0, "forward", "repeated-draw") and finding.tensor == "3"
