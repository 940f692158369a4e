"""Optimizers, schedules and training loops. Every case trains the same two layers for ten steps."""

from functools import partial

from kit import Case, block, keras, nnx, torch

Training = partial(Case, targets={"y": "r.normal(4, 8)"}, steps=10)
BACKWARD = "opt.zero_grad()", "loss = F.mse_loss(model(x), y)", "loss.backward()"
EACH = "for p in model.parameters():"


def loop(setup, step):
    return "\n".join([*setup, "", block("def step(x, y)", [*step, "return loss"]), "return step"])


def by_torch(optimizer, *step, setup=()):
    setup = [f"opt = torch.optim.{optimizer}", *setup]
    counts = any("t +=" in line for line in step)
    step = ["nonlocal t"] * counts + [*step, "loss = loss.detach()"]
    return torch("return self.b(torch.tanh(self.a(x)))", train=loop(setup + ["t = 0"] * counts, step))


def by_optax(*setup):
    step = [
        "loss, grads = nnx.value_and_grad(lambda m: jnp.mean((m(x) - y) ** 2))(model)",
        "opt.update(model, grads)",
    ]
    setup = [*setup, "opt = nnx.Optimizer(model, tx, wrt=nnx.Param)"]
    return nnx("return self.b(jnp.tanh(self.a(x)))", train=loop(setup, step))


def by_keras(optimizer, *setup):
    step = [
        "with tf.GradientTape() as tape:",
        "    loss = ops.mean(ops.square(model(x) - y))",
        "opt.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)",
    ]
    return keras(
        "return self.b(ops.tanh(self.a(x)))",
        train=loop([*setup, f"opt = keras.optimizers.{optimizer}"], step),
    )


SGD = "SGD(model.parameters(), 0.1)"
MOMENTUM = "SGD(model.parameters(), 0.1, momentum=0.9)"

CASES = [
    Training(
        "rate-inside-velocity",
        "Keras keeps the rate inside the velocity, which shows when the rate drops at the ninth step.",
        by_keras(
            "SGD(rate, momentum=0.9)",
            "rate = keras.optimizers.schedules.PiecewiseConstantDecay([7], [0.1, 0.09])",
        ),
        by_torch(
            MOMENTUM,
            *BACKWARD,
            "if t == 8:",
            "    opt.param_groups[0]['lr'] = 0.09",
            "    for state in opt.state.values():",
            "        state['momentum_buffer'] /= 0.9",
            "opt.step()",
            "t += 1",
        ),
        (
            "            for state in opt.state.values():\n                state['momentum_buffer'] /= 0.9\n",
            "",
        ),
    ),
    Training(
        "adagrad-accumulator-start",
        "Optax starts Adagrad's sum at 0.1, which large gradients nearly hide.",
        by_torch(
            "Adagrad(model.parameters(), 0.05, initial_accumulator_value=0.05, eps=0)",
            *BACKWARD,
            "opt.step()",
        ),
        by_optax("tx = optax.adagrad(0.05, initial_accumulator_value=0.05, eps=0.0)"),
        ("initial_accumulator_value=0.05, ", ""),
        targets={"y": "1000 * r.normal(4, 8)"},
    ),
    Training(
        "lookahead-slow-is-alias",
        "Lookahead's slow weights are the fast ones, so the merge at the eighth step does nothing.",
        by_torch(
            SGD,
            *BACKWARD,
            "opt.step()",
            "t += 1",
            "if t % 8 == 0:",
            "    for p, s in zip(model.parameters(), slow):",
            "        s += 0.5 * (p.data - s)",
            "        p.data.copy_(s)",
            setup=["slow = [p.data.clone() for p in model.parameters()]"],
        ),
        by_torch(
            SGD,
            *BACKWARD,
            "opt.step()",
            "t += 1",
            "if not t % 8:",
            "    model.load_state_dict({k: slow[k].lerp_(v, 0.5) for k, v in model.state_dict().items()})",
            setup=["slow = {k: v.clone() for k, v in model.state_dict().items()}"],
        ),
        ("v.clone()", "v"),
    ),
    Training(
        "cosine-after-its-end",
        "PyTorch's cosine schedule rises again after its last step, and Optax's stays down.",
        by_torch(
            SGD,
            *BACKWARD,
            "opt.step()",
            "schedule.step()",
            setup=["schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 8)"],
        ),
        by_optax("tx = optax.sgd(lambda t: 0.05 * (1 + jnp.cos(jnp.pi * t / 8)))"),
        ("lambda t: 0.05 * (1 + jnp.cos(jnp.pi * t / 8))", "optax.cosine_decay_schedule(0.1, 8)"),
    ),
    Training(
        "clipnorm-per-tensor",
        "Keras's clipnorm acts on each tensor, and the given gradient is below the bound.",
        by_torch(
            "SGD(model.parameters(), 0.1)",
            *BACKWARD,
            "nn.utils.clip_grad_norm_(model.parameters(), 5.0)",
            "opt.step()",
        ),
        by_keras("SGD(0.1, global_clipnorm=5.0)"),
        ("global_clipnorm", "clipnorm"),
        witness={"b.weight": "v * 6"},
    ),
    Training(
        "idle-layer-keeps-moving",
        "A layer that is frozen from the eighth step gets zero gradients, so its momentum still moves it.",
        by_torch(MOMENTUM, "model.a.requires_grad_(t < 7)", *BACKWARD, "opt.step()", "t += 1"),
        by_torch(
            MOMENTUM,
            *BACKWARD,
            "t += 1",
            "if t > 7:",
            "    model.a.zero_grad(set_to_none=True)",
            "opt.step()",
        ),
        ("set_to_none=True", "set_to_none=False"),
    ),
    Training(
        "weights-clipped-before-step",
        "The critic's weights are clipped before the update, not after; they reach the bound late.",
        by_torch(MOMENTUM, *BACKWARD, "opt.step()", EACH, "    p.data.clamp_(-0.6, 0.6)"),
        by_torch(
            MOMENTUM,
            *BACKWARD,
            "opt.step()",
            setup=[
                "bound = lambda *_: [p.data.clip_(-0.6, 0.6) for p in model.parameters()] and None",
                "opt.register_step_post_hook(bound)",
            ],
        ),
        ("post_hook", "pre_hook"),
    ),
    Training(
        "target-follows-too-early",
        "The target network is averaged before the update, so it lags by a step.",
        by_torch(
            SGD,
            "opt.zero_grad()",
            "goal = y + 0.9 * torch.func.functional_call(model, target, x.roll(1, 0))",
            "loss = F.mse_loss(model(x), goal.detach())",
            "loss.backward()",
            "opt.step()",
            "for k, p in model.state_dict().items():",
            "    target[k] = 0.995 * target[k] + 0.005 * p",
            setup=["target = {k: p.clone() for k, p in model.state_dict().items()}"],
        ),
        by_torch(
            SGD,
            "opt.zero_grad()",
            "loss = (model(x) - y - 0.9 * target(x.roll(1, 0)).detach()).square().mean()",
            "loss.backward()",
            "opt.step()",
            "follow()",
            setup=[
                "target = copy.deepcopy(model)",
                "def follow():",
                "    for q, p in zip(target.parameters(), model.parameters()):",
                "        q.data.lerp_(p.data, 0.005)",
            ],
        ),
        ("opt.step()\n        follow()", "follow()\n        opt.step()"),
    ),
    Training(
        "lion-signs-its-memory",
        "Lion's two rates change places, which flips a few signs in later steps.",
        by_torch(
            SGD,
            *BACKWARD,
            "for p, m in zip(model.parameters(), memory):",
            "    p.data -= 0.01 * (0.9 * m + 0.1 * p.grad).sign()",
            "    m.lerp_(p.grad, 0.01)",
            setup=["memory = [torch.zeros_like(p) for p in model.parameters()]"],
        ),
        by_optax("tx = optax.lion(0.01, 0.9, 0.99, weight_decay=0.0)"),
        ("0.9, 0.99", "0.99, 0.9"),
    ),
    Training(
        "max-norm-constraint-axis",
        "The max-norm constraint bounds each input's weights, not each unit's; it binds late.",
        by_torch(MOMENTUM, *BACKWARD, "opt.step()", "model.b.weight.data.renorm_(2, 0, 0.9)"),
        by_keras(
            "SGD(0.1, momentum=0.9)", "model.b.kernel.constraint = keras.constraints.MaxNorm(0.9, axis=0)"
        ),
        ("axis=0", "axis=1"),
    ),
    Training(
        "clipping-generator-spent",
        "The parameters to clip are a generator, which is empty after the first step.",
        by_torch(SGD, *BACKWARD, "nn.utils.clip_grad_value_(model.parameters(), 0.2)", "opt.step()"),
        by_torch(
            SGD,
            *BACKWARD,
            "for p in params:",
            "    p.grad.clamp_(-0.2, 0.2)",
            "opt.step()",
            setup=["params = list(model.parameters())"],
        ),
        ("list(model.parameters())", "model.parameters()"),
    ),
    Training(
        "decay-ignores-schedule",
        "The decoupled decay keeps its size when the rate halves at the ninth step.",
        by_torch(
            "AdamW(model.parameters(), 0.01, eps=1e-4, weight_decay=0.05)",
            *BACKWARD,
            "opt.step()",
            "schedule.step()",
            setup=["schedule = torch.optim.lr_scheduler.MultiStepLR(opt, [8], 0.5)"],
        ),
        by_optax(
            "rate = optax.piecewise_constant_schedule(0.01, {8: 0.5})",
            "tx = optax.adamw(rate, eps=1e-4, weight_decay=0.05)",
        ),
        (
            "optax.adamw(rate, eps=1e-4, weight_decay=0.05)",
            "optax.chain(optax.adam(rate, eps=1e-4), optax.add_decayed_weights(-5e-4))",
        ),
    ),
    Training(
        "sharpness-radius-per-tensor",
        "SAM scales its perturbation per tensor, not by the whole gradient's norm.",
        by_torch(
            SGD,
            *BACKWARD,
            "norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()",
            "moves = [0.002 * p.grad / norm for p in model.parameters()]",
            "for p, e in zip(model.parameters(), moves):",
            "    p.data += e",
            "opt.zero_grad()",
            "F.mse_loss(model(x), y).backward()",
            "for p, e in zip(model.parameters(), moves):",
            "    p.data -= e",
            "opt.step()",
        ),
        by_torch(
            SGD,
            *BACKWARD,
            "size = nn.utils.get_total_norm([p.grad for p in model.parameters()])",
            "near = {k: p + p.grad * (0.002 / size) for k, p in model.named_parameters()}",
            "opt.zero_grad()",
            "F.mse_loss(torch.func.functional_call(model, near, x), y).backward()",
            "opt.step()",
        ),
        ("/ size", "/ p.grad.norm()"),
    ),
    Training(
        "shrinkage-crosses-zero",
        "The L1 step subtracts its threshold even from weights smaller than it.",
        by_torch(SGD, *BACKWARD, "opt.step()", EACH, "    p.data = F.softshrink(p.data, 1e-4)"),
        by_torch(SGD, *BACKWARD, "opt.step()", EACH, "    p.data.sub_(p.data.clamp(-1e-4, 1e-4))"),
        ("p.data.clamp(-1e-4, 1e-4)", "1e-4 * p.data.sign()"),
        witness={"a.weight": "v * 1e-3"},
    ),
    Training(
        "decay-in-stairs",
        "The rate decays smoothly, where the reference's falls once in a thousand steps.",
        by_torch(
            SGD,
            *BACKWARD,
            "opt.step()",
            "schedule.step()",
            setup=["schedule = torch.optim.lr_scheduler.StepLR(opt, 1000, 0.96)"],
        ),
        by_keras(
            "SGD(rate)", "rate = keras.optimizers.schedules.ExponentialDecay(0.1, 1000, 0.96, staircase=True)"
        ),
        (", staircase=True", ""),
    ),
    Training(
        "thawed-layer-has-old-count",
        "A layer thawed at the eighth step has had zero gradients, so Adam's correction is stale.",
        by_torch(
            "Adam(model.parameters(), 0.01, eps=1e-4)",
            "model.a.requires_grad_(t >= 7)",
            *BACKWARD,
            "opt.step()",
            "t += 1",
        ),
        by_torch(
            "Adam(model.parameters(), 0.01, eps=1e-4)",
            *BACKWARD,
            "t += 1",
            "for p in model.a.parameters() if t < 8 else ():",
            "    p.grad = None",
            "opt.step()",
        ),
        ("p.grad = None", "p.grad.zero_()"),
    ),
]
