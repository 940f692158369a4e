import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import xcheck
from ports import assert_clean, code_of, net, normal, only
from steps import X, Y, adam, averaging, entropy, mlp, scheduled, sgd, stepping, train, when, with_average
from xcheck.errors import XcheckError


def by_hand(model):
    parameters = list(model.parameters())
    buffers = [torch.zeros_like(p) for p in parameters]

    def step(x, y):
        loss = -model(x).log_softmax(-1).gather(1, y[:, None]).mean()
        gradients = torch.autograd.grad(loss, parameters)
        with torch.no_grad():
            for parameter, buffer, gradient in zip(parameters, buffers, gradients, strict=True):
                parameter -= 0.05 * buffer.mul_(0.9).add_(gradient)
        return loss

    return step


def in_halves(divide_loss=1.0, divide_gradient=1.0):
    def make_step(model):
        optimizer = sgd(model)

        def step(x, y):
            optimizer.zero_grad()
            total = 0.0
            for part, labels in zip(x.chunk(2), y.chunk(2), strict=True):
                loss = F.cross_entropy(model(part), labels)
                (loss / divide_loss).backward()
                total += loss.item() / 2
            for parameter in model.parameters():
                parameter.grad /= divide_gradient
            optimizer.step()
            return total

        return step

    return make_step


def every_other_step(model):
    optimizer, counter = adam(model), iter(range(100))

    def step(x, y):
        loss = entropy(model, x, y, 0)
        (loss / 2).backward()
        if next(counter) % 2:
            optimizer.step()
            optimizer.zero_grad()
        return {"loss": loss}

    return step


@pytest.mark.parametrize(
    "port", [stepping(), by_hand, in_halves(2), in_halves(1, 2), in_halves(1 / 512, 1024)]
)
def test_rewritten_steps_are_equivalent(port):
    report = train(stepping(), port)
    assert_clean(report)
    [drift] = report.drifts
    assert drift.losses == pytest.approx(drift.reference_losses, rel=1e-5)
    assert len(drift.weights) == 5 and max(drift.weights) < 1e-6
    assert drift.losses[-1] < drift.losses[0]
    assert all(0 < side.rounding < 1e-6 for side in report.sides.values())


def test_gradients_may_be_gathered_over_several_steps():
    assert_clean(train(every_other_step, every_other_step, steps=6))


def test_micro_batches_that_are_not_averaged():
    assert when(only(train(stepping(), in_halves()))) == (0, "gradient", "loss-reduction")


def test_a_stale_gradient_is_one_finding_at_the_second_step():
    assert when(only(train(stepping(), stepping(clears=False)))) == (1, "gradient", "stale-gradient")


def test_a_stale_gradient_hides_no_other_fault():
    faster = stepping(optimizer_of=lambda m: torch.optim.SGD(m.parameters(), 0.1, 0.9), clears=False)
    found = [when(finding) for finding in train(stepping(), faster).findings]
    assert found == [(0, "update", "lr-schedule"), (1, "gradient", "stale-gradient")]


def test_a_loss_that_parts_later_is_found_at_its_step_and_line():
    def annealed(model, x, y, step):
        logits = model(x)
        return F.cross_entropy(logits, y) + 0.1 * min(step, 2) * logits.square().mean()

    def unbounded(model, x, y, step):
        logits = model(x)
        return F.cross_entropy(logits, y) + 0.1 * step * logits.square().mean()

    finding = only(train(stepping(annealed), stepping(unbounded)))
    assert (finding.step, finding.phase) == (3, "loss")
    assert "0.1 * step" in code_of(finding)


def test_a_returned_loss_that_is_not_the_differentiated_one():
    def doubled(model):
        step = stepping()(model)
        return lambda x, y: 2 * step(x, y)

    assert when(only(train(stepping(), doubled))) == (0, "loss", None)


def test_a_hook_that_changes_a_gradient():
    def hooked(model, x, y, step):
        logits = model(x)
        logits.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return F.cross_entropy(logits, y)

    finding = only(train(stepping(), stepping(hooked)))
    assert (finding.step, finding.phase) == (0, "gradient")


def test_a_setting_that_the_real_gradients_hide_is_found_by_the_probe():
    def clipping(model):
        optimizer = sgd(model)

        @optimizer.register_step_pre_hook
        def clip(*_):
            nn.utils.clip_grad_norm_(model.parameters(), 50)

        return optimizer

    finding = only(train(stepping(optimizer_of=clipping), stepping()))
    assert when(finding) == (0, "update", "gradient-clipping") and finding.probe


def test_a_late_change_of_rate_is_found_at_its_step():
    def dropping(at):
        def optimizer_of(model):
            optimizer = adam(model)
            schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [at])
            optimizer.register_step_post_hook(lambda *_: schedule.step())
            return optimizer

        return stepping(optimizer_of=optimizer_of)

    assert when(only(train(dropping(20), dropping(21), steps=24))) == (20, "update", "lr-schedule")


def test_parameters_that_only_one_side_trains():
    partly = stepping(optimizer_of=lambda model: sgd(model[0]))
    finding = only(train(stepping(), partly))
    assert when(finding) == (0, "update", "frozen-weight") and finding.places == ("2.weight", "2.bias")
    assert "the reference does not train" in only(train(partly, stepping())).summary
    frozen = mlp()
    frozen[0].requires_grad_(False)
    assert when(only(train(stepping(), stepping(), (mlp(), frozen)))) == (0, "gradient", "frozen-weight")
    assert_clean(train(stepping(optimizer_of=lambda m: sgd(m[2])), stepping(), (mlp(), frozen)))


def test_a_weight_that_the_port_does_not_tie():
    tied = net(lambda m, x: m.out(m.a(m.a(x).tanh())), a=nn.Linear(6, 6), out=nn.Linear(6, 3))
    assert_clean(train(stepping(), stepping(), (tied, copy.deepcopy(tied))))
    parts = {"table": nn.Embedding(3, 6), "out": nn.Linear(6, 3, bias=False)}
    models = [net(lambda m, x: m.out(m.table(x).tanh()), **copy.deepcopy(parts)) for _ in range(2)]
    models[0].out.weight = models[0].table.weight
    assert when(only(train(stepping(), stepping(), models, x=Y[::-1].copy()))) == (
        0,
        "gradient",
        "untied-weights",
    )


def test_a_head_that_only_training_uses_is_paired_by_its_use():
    def reference(model, x, y, step):
        return F.cross_entropy(model.head(model(x)), y)

    def port(model, x, y, step):
        return F.cross_entropy(model(x) @ model.kernel, y)

    first = net(lambda m, x: m.body(x).tanh(), body=nn.Linear(6, 3), head=nn.Linear(3, 3, bias=False))
    second = net(lambda m, x: m.body(x).tanh(), body=nn.Linear(6, 3), kernel=nn.Parameter(torch.randn(3, 3)))
    assert_clean(train(stepping(reference), stepping(port), (first, second)))


def test_a_forward_fault_is_reported_once_beside_an_update_fault():
    models = mlp(nn.LayerNorm(12)), mlp(nn.LayerNorm(12, eps=1e-3))
    other = stepping(optimizer_of=lambda m: torch.optim.Adam(m.parameters(), 1e-2, eps=1e-4))
    found = [when(finding) for finding in train(stepping(optimizer_of=adam), other, models).findings]
    assert found == [(0, "forward", "norm-epsilon"), (0, "update", "optimizer-epsilon")]


def test_momentum_of_running_statistics():
    finding = only(
        train(stepping(), stepping(), (mlp(nn.BatchNorm1d(12)), mlp(nn.BatchNorm1d(12, momentum=0.9))))
    )
    assert when(finding) == (0, "state", "norm-momentum")
    assert finding.fix == "momentum=0.1" and finding.places == ("1.running_mean", "1.running_var")


def test_an_average_of_the_weights():
    slow, fast = (averaging(stepping(), share) for share in (0.01, 0.99))
    assert_clean(train(slow, slow, with_average()))
    assert when(only(train(slow, fast, with_average()))) == (0, "update", "average-decay")


def test_two_players_in_one_step():
    def adversarial(model):
        optimizers = adam(model.maker), adam(model.judge)

        def step(noise, real):
            optimizers[1].zero_grad()
            fake = model(noise)
            judged = F.softplus(model.judge(fake.detach())).mean() + F.softplus(-model.judge(real)).mean()
            judged.backward()
            optimizers[1].step()
            optimizers[0].zero_grad()
            F.softplus(-model.judge(fake)).mean().backward()
            optimizers[0].step()
            return judged

        return step

    models = [net(lambda m, x: m.maker(x), maker=nn.Linear(6, 4), judge=nn.Linear(4, 2)) for _ in range(2)]
    assert_clean(train(adversarial, adversarial, models, y=normal(8, 4, seed=1)))


def test_the_models_are_left_as_they_were():
    models = mlp(nn.BatchNorm1d(12)), mlp(nn.BatchNorm1d(12))
    before = [copy.deepcopy(model.state_dict()) for model in models]
    assert_clean(train(stepping(optimizer_of=adam), stepping(optimizer_of=adam), models))
    for model, state in zip(models, before, strict=True):
        assert not model.training and all(p.grad is None for p in model.parameters())
        assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())


def test_a_step_without_a_loss_is_refused():
    def silent(model):
        step = stepping()(model)
        return lambda x, y: step(x, y) and None

    with pytest.raises(XcheckError, match=r"the step of the port returns no loss \(.*steps.py:\d+\)"):
        train(stepping(), silent)


def test_a_run_that_changes_no_parameter():
    idle = stepping(optimizer_of=lambda model: sgd(copy.deepcopy(model)))
    with pytest.raises(XcheckError, match=r"5 steps of the reference take a gradient \(.*\) and change no"):
        train(idle, idle)
    assert only(train(stepping(), idle)).cause == "frozen-weight"


def test_nan_is_reported_with_its_step():
    def exploding(model, x, y, step):
        return entropy(model, x, y, step) * torch.tensor(1.0 - step / 1.5).sqrt()

    report = train(stepping(exploding), stepping(exploding))
    assert report.verdict == "inconclusive"
    assert "NaN or infinity appears in step 2 of the reference" in report.doubts[0]

    def bounded(model, x, y, step):
        return entropy(model, x, y, step) * torch.tensor(1.0 - step / 1.5).abs().sqrt()

    finding = only(train(stepping(bounded), stepping(exploding)))
    assert when(finding) == (2, "loss", "non-finite")


def test_a_gradient_that_escapes_is_inconclusive_at_its_line():
    def functional(model):
        def step(x, y):
            def loss_of(weights):
                return F.cross_entropy(torch.func.functional_call(model, weights, x), y)

            gradients, loss = torch.func.grad_and_value(loss_of)(dict(model.named_parameters()))
            with torch.no_grad():
                for name, parameter in model.named_parameters():
                    parameter -= 0.1 * gradients[name]
            return loss

        return step

    report = train(stepping(), functional)
    assert report.verdict == "inconclusive" and "test_steps.py:" in report.doubts[0]


def test_a_port_that_raises_in_its_step():
    finding = only(train(stepping(), stepping(lambda model, x, y, step: F.cross_entropy(model(x), y[:3]))))
    assert finding.cause == "raises" and finding.step == 0 and "y[:3]" in code_of(finding)
    with pytest.raises(XcheckError, match="the step of the reference raised"):
        train(stepping(lambda *_: 1 / 0), stepping())


@pytest.mark.parametrize(
    ("options", "words"),
    [({"targets": Y}, "need `step`"), ({"step": by_hand}, "a pair"), ({"step": (by_hand, 3)}, "got a int")],
)
def test_bad_arguments(options, words):
    with pytest.raises(XcheckError, match=words):
        xcheck.compare(mlp(), mlp(), X, **options)


def gathering(*, clears=True, adds=True, shares=(0.5, 0.5)):
    """Micro-batches whose gradients the step adds up itself."""

    def make_step(model):
        optimizer, parameters = sgd(model), list(model.parameters())
        totals = [torch.zeros_like(p) for p in parameters]

        def step(x, y):
            loss = 0.0
            for part, labels, share in zip(x.chunk(2), y.chunk(2), shares, strict=True):
                own = F.cross_entropy(model(part), labels)
                for total, gradient in zip(totals, torch.autograd.grad(own, parameters), strict=True):
                    total.copy_(total * adds + share * gradient)
                loss += own.item() / 2
            for parameter, total in zip(parameters, totals, strict=True):
                parameter.grad = total.clone()
                total.mul_(not clears)
            optimizer.step()
            return loss

        return step

    return make_step


def test_what_a_step_does_with_its_micro_batches_after_the_boundary():
    assert_clean(train(stepping(), gathering()))
    assert when(only(train(stepping(), gathering(clears=False)))) == (1, "gradient", "stale-gradient")
    assert when(only(train(stepping(), gathering(adds=False)))) == (0, "gradient", None)
    for share in (0.1, 0.48):
        assert train(stepping(), gathering(shares=(0.5, share))).verdict == "inconclusive"


def test_an_optimizer_behind_a_scaled_loss_is_fitted_in_true_gradients():
    other = stepping(optimizer_of=lambda model: torch.optim.SGD(model.parameters(), 0.05, momentum=0.8))
    assert when(only(train(other, in_halves(1, 2)))) == (1, "update", "optimizer-momentum")


def test_decay_in_the_loss_or_in_the_optimizer():
    def penalising(strength):
        def loss_of(model, x, y, step):
            penalty = strength * sum(p.square().sum() for p in model.parameters()) / 2
            return entropy(model, x, y, step) + penalty - penalty.detach()

        return stepping(loss_of)

    decaying = stepping(optimizer_of=lambda m: torch.optim.SGD(m.parameters(), 0.05, 0.9, weight_decay=0.01))
    report = train(decaying, penalising(0.01))
    assert_clean(report)
    assert "in its loss" in report.notes[-1] and not report.not_compared
    assert train(decaying, penalising(0.02)).verdict == "diverged"
    assert when(only(train(stepping(), penalising(0.01)))) == (0, "gradient", None)


def test_schedules_that_part_after_the_last_step():
    port = stepping(optimizer_of=scheduled(sgd, lambda step: 0.3 if step > 2 else 1))
    assert when(only(train(stepping(), port, steps=3))) == (3, "update", "lr-schedule")


def test_a_bias_before_a_norm_is_not_taken_for_frozen():
    def decaying(strength):
        return stepping(
            optimizer_of=lambda m: torch.optim.AdamW(m.parameters(), eps=0.1, weight_decay=strength)
        )

    models = mlp(nn.BatchNorm1d(12)), mlp(nn.BatchNorm1d(12))
    assert only(train(decaying(0), decaying(0.1), models)).cause == "weight-decay-scope"


def test_no_grad_around_a_frozen_layer_is_no_fault():
    def without_gradient(m, x):
        with torch.no_grad():
            features = m.frozen(x).tanh()
        return m.head(features)

    def parts():
        return {"frozen": nn.Linear(6, 6).requires_grad_(False), "head": nn.Linear(6, 3)}

    models = net(lambda m, x: m.head(m.frozen(x).tanh()), **parts()), net(without_gradient, **parts())
    report = train(stepping(), stepping(), models)
    assert_clean(report)
    assert "reach no parameter that is trained" in report.notes[-1]


def tempered(start):
    torch.manual_seed(0)
    return net(lambda m, x: m.out(x), out=nn.Linear(6, 3), temperature=nn.Parameter(torch.tensor(start)))


def by_temperature(model, x, y, step):
    return F.cross_entropy(model(x) / model.temperature, y)


def test_a_kept_weight_that_only_the_loss_reads():
    step = stepping(by_temperature)
    assert_clean(train(step, step, (tempered(0.4), tempered(0.4)), weights="keep"))
    finding = only(train(step, step, (tempered(0.4), tempered(0.7)), weights="keep"))
    assert when(finding) == (0, "weights", "weight-value") and finding.tensor == "temperature"


def test_a_clamped_scalar_does_not_spoil_the_fit():
    def clamping(eps, decay):
        def optimizer_of(model):
            groups = [
                {"params": model.out.parameters()},
                {"params": [model.temperature], "weight_decay": decay},
            ]
            optimizer = torch.optim.AdamW(groups, 1e-2, eps=eps, weight_decay=0.1)
            optimizer.register_step_post_hook(lambda *_: model.temperature.data.clamp_(0.1, 0.45))
            return optimizer

        return stepping(by_temperature, optimizer_of)

    models = tempered(0.3), tempered(0.3)
    assert only(train(clamping(1e-8, 0), clamping(1e-8, 0.1), models)).cause == "weight-decay-scope"


def test_a_fault_in_the_models_last_op_is_not_blamed_on_the_loss_too():
    models = [
        net(lambda m, x: m.act(m.out(x)), out=nn.Linear(6, 3), act=act) for act in (nn.SiLU(), nn.GELU())
    ]
    assert when(only(train(stepping(), stepping(), models))) == (0, "forward", "activation-function")


def adamw(rate, decay):
    return stepping(
        optimizer_of=lambda model: torch.optim.AdamW(model.parameters(), rate, weight_decay=decay)
    )


def added_decay(rate, decay):
    """As Optax rounds it: the decay is added to the step, and not multiplied into the weight."""

    def optimizer_of(model):
        optimizer = torch.optim.Adam(model.parameters(), rate)

        @optimizer.register_step_pre_hook
        def shrink(*_):
            for parameter in model.parameters():
                parameter.data -= rate * decay * parameter.data

        return optimizer

    return stepping(optimizer_of=optimizer_of)


@pytest.mark.parametrize("rate", [3.1e-6, 5e-6, 1e-5, 2e-5, 5e-5])
def test_a_faint_decay_may_be_rounded_either_way(rate):
    assert_clean(train(adamw(rate, 0.01), added_decay(rate, 0.01), steps=2))


@pytest.mark.parametrize(
    ("rate", "decay", "cause"), [(2e-5, 0, "weight-decay-scope"), (1e-3, 1e-4, "weight-decay-rate")]
)
def test_a_faint_decay_is_found(rate, decay, cause):
    assert when(only(train(adamw(rate, 0.01), added_decay(rate, decay)))) == (0, "update", cause)


def test_the_rounded_norm_of_a_large_table_is_no_fault():
    def clipping(dtype):
        def optimizer_of(model):
            optimizer = torch.optim.SGD(model.parameters(), 0.1)

            @optimizer.register_step_pre_hook
            def clip(*_):
                model.weight.grad /= model.weight.grad.to(dtype).norm().clamp(min=1)

            return optimizer

        return stepping(optimizer_of=optimizer_of)

    models = nn.Embedding(30_000, 384), nn.Embedding(30_000, 384)
    assert_clean(train(clipping(torch.float32), clipping(torch.float64), models, x=Y, steps=1))


def test_a_step_with_other_arguments_is_bad_input():
    with pytest.raises(XcheckError, match=r"(?s)step of the port cannot be called.*give it 2 arguments"):
        train(stepping(), lambda model: lambda x: 0.0)
