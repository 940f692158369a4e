"""Reinforcement learning."""

from kit import Case, keras, linen, nnx, onnx, torch

POLICY = {"shift": "0.01 * r.normal(16)", "adv": "r.normal(16)"}

CASES = [
    Case(
        "ppo-clips-without-minimum",
        "The objective is the clipped term alone; ratios near one hide it.",
        torch("ratio = shift.exp()", "return -torch.min(ratio * adv, ratio.clamp(0.8, 1.2) * adv).mean()"),
        torch(
            "ratio = torch.exp(shift)",
            "bounded = torch.where(adv > 0, ratio.clamp(max=1.2), ratio.clamp(min=0.8))",
            "return -(bounded * adv).mean()",
        ),
        ("(bounded *", "(ratio.clamp(0.8, 1.2) *"),
        inputs=POLICY,
        witness={"shift": "v * 50"},
    ),
    Case(
        "dual-clip-forgotten",
        "The second clip, for negative advantages at ratios above 3, is missing.",
        torch(
            "ratio = shift.exp()",
            "inner = torch.min(ratio * adv, ratio.clamp(0.8, 1.2) * adv)",
            "return torch.where(adv < 0, torch.max(inner, 3 * adv), inner)",
        ),
        nnx(
            "ratio = jnp.exp(shift)",
            "return adv * jnp.where(adv < 0, jnp.clip(ratio, 0.8, 3), jnp.minimum(ratio, 1.2))",
        ),
        ("jnp.clip(ratio, 0.8, 3)", "jnp.maximum(ratio, 0.8)"),
        inputs=POLICY,
        witness={"shift": "v * 200"},
    ),
    Case(
        "value-clip-optimistic",
        "The clipped value loss takes the smaller error, not the larger.",
        torch(
            "near = old + (new - old).clamp(-0.2, 0.2)",
            "return torch.max((new - goal) ** 2, (near - goal) ** 2).mean()",
        ),
        linen(
            "both = jnp.stack([new, jnp.clip(new, old - 0.2, old + 0.2)])",
            "return jnp.square(both - goal).max(0).mean()",
        ),
        (".max(0)", ".min(0)"),
        inputs={"old": "r.normal(16)", "new": "old + 0.01 * r.normal(16)", "goal": "r.normal(16)"},
        witness={"new": "v * 2"},
    ),
    Case(
        "vtrace-one-threshold",
        "V-trace cuts the trace at the threshold of the errors; the given ratios are below both.",
        torch(
            "rho, acc, out = shift.exp(), 0, []",
            "for t in reversed(range(16)):",
            "    acc = rho[t].clamp(max=2) * adv[t] + 0.9 * rho[t].clamp(max=1) * acc",
            "    out.append(acc)",
            "return torch.stack(out[::-1])",
        ),
        nnx(
            "rho = jnp.exp(shift)",
            "terms = jnp.minimum(rho, 2) * adv, 0.9 * jnp.minimum(rho, 1)",
            "return jax.lax.scan(lambda acc, t: (t[0] + t[1] * acc,) * 2, 0.0, terms, reverse=True)[1]",
        ),
        ("minimum(rho, 1)", "minimum(rho, 2)"),
        inputs=POLICY | {"shift": "r.uniform(-0.5, -0.05, 16)"},
        witness={"shift": "-v"},
    ),
    Case(
        "double-q-is-plain-q",
        "The target network chooses its own action; it starts as a copy of the online one.",
        torch(
            "choice = (x @ self.online).argmax(1, keepdim=True)",
            "return 0.99 * (x @ self.target).gather(1, choice)[:, 0]",
        ),
        keras(
            "q, later = ops.matmul(x, self.online), ops.matmul(x, self.target)",
            "return 0.99 * ops.sum(later * ops.one_hot(ops.argmax(q, 1), 3), 1)",
        ),
        ("argmax(q,", "argmax(later,"),
        weights={"online": "(w := r.normal(8, 3))", "target": "w"},
        witness={"online": "-v"},
    ),
    Case(
        "projection-loses-atom",
        "The categorical projection drops the mass of a return that lands on an atom, as clipped ones do.",
        torch(
            "at = (reward[:, None] + 0.9 * (torch.arange(8) - 3.5)).clamp(-3.5, 3.5).detach() + 3.5",
            "share = (1 - (at[..., None] - torch.arange(8)).abs()).relu()",
            "return torch.einsum('bi,bij->bj', self.a(x).softmax(1), share)",
        ),
        torch(
            "at = (reward.detach()[:, None] + 0.9 * torch.linspace(-3.5, 3.5, 8) + 3.5).clamp(0, 7)",
            "p, low = self.a(x).softmax(1), at.floor().clamp(max=6)",
            "high = low + 1",
            "out = torch.zeros_like(p).scatter_add(1, low.long(), p * (high - at))",
            "return out.scatter_add(1, high.long(), p * (at - low))",
        ),
        ("at.floor().clamp(max=6)\n        high = low + 1", "at.floor()\n        high = at.ceil()"),
        inputs={"x": "r.normal(4, 8)", "reward": "0.05 * r.normal(4)"},
        witness={"reward": "v * 30"},
    ),
    Case(
        "symlog-flat-at-zero",
        "sign(x) log1p(|x|) has no gradient at zero, where a zero-initialised head starts.",
        torch(
            "h = self.a(x) @ self.head",
            "side = torch.where(h < 0, -1.0, 1.0)",
            "return side * torch.log1p(side * h)",
        ),
        nnx("h = self.a(x) @ self.head[...]", "s = jnp.where(h >= 0, 1, -1)", "return jnp.log1p(h * s) * s"),
        ("jnp.where(h >= 0, 1, -1)", "jnp.sign(h)"),
        weights={"head": "np.zeros((8, 2))"},
    ),
    Case(
        "free-nats-after-mean",
        "The free nat is granted to the batch's mean, not to each sample.",
        torch("return (0.5 * (x @ self.w).square().sum(1)).clamp(min=1).mean()"),
        keras(
            "kl = tf.reduce_sum(tf.square(tf.matmul(x, self.w)), 1) / 2",
            "return 1 + tf.reduce_mean(tf.nn.relu(kl - 1))",
        ),
        ("tf.reduce_mean(tf.nn.relu(kl - 1))", "tf.nn.relu(tf.reduce_mean(kl) - 1)"),
        weights={"w": "r.normal(8, 8)"},
        witness={"x": "v * [[1], [1], [1], [0.01]]"},
    ),
    Case(
        "kl-balance-reversed",
        "KL balancing trains the posterior with the prior's share; the value is the same.",
        torch(
            "q, p = self.a(x).log_softmax(1), self.b(x).log_softmax(1)",
            "prior = (q.detach().exp() * (q.detach() - p)).sum(1)",
            "return 0.8 * prior + 0.2 * (q.exp() * (q - p.detach())).sum(1)",
        ),
        linen(
            "q, p, share = nn.log_softmax(self.a(x)), nn.log_softmax(self.b(x)), 0.8",
            "q = share * jax.lax.stop_gradient(q) + (1 - share) * q",
            "p = share * p + (1 - share) * jax.lax.stop_gradient(p)",
            "return jnp.sum(jnp.exp(q) * (q - p), 1)",
        ),
        ("0.8", "0.2"),
    ),
    Case(
        "reward-sign-for-clip",
        "Rewards are clipped, where the reference takes their sign; the given ones are whole.",
        torch("return reward.sign() + 0.99 * self.a(x).amax(1)"),
        onnx("r = (reward > 0).float() - (reward < 0).float()", "return r + self.a(x).max(1).values * 0.99"),
        ("(reward > 0).float() - (reward < 0).float()", "reward.clamp(-1, 1)"),
        inputs={"x": "r.normal(4, 8)", "reward": "np.array([0.0, 1, -1, 7])"},
        witness={"reward": "v / 10"},
        keep=True,
    ),
    Case(
        "mixer-relu-for-abs",
        "QMIX's weights are made positive by relu, not by their size; the given ones are positive.",
        torch("return F.elu((q * (self.a(x) + self.offset).abs()).sum(1))"),
        torch(
            "w = torch.abs(self.offset + self.a(x))",
            "return F.elu(torch.bmm(q[:, None], w[..., None]).flatten())",
        ),
        ("torch.abs", "torch.relu"),
        inputs={"x": "0.2 * r.normal(4, 8)", "q": "r.normal(4, 8)"},
        weights={"offset": "np.ones(8)"},
        witness={"offset": "-v"},
        keep=True,
    ),
    Case(
        "baseline-learns-from-policy",
        "The policy term's advantage passes gradient to the value head.",
        torch(
            "adv = goal - self.b(x)[:, 0]",
            "return 0.5 * adv**2 - 1e-2 * self.a(x).log_softmax(1)[:, 0] * adv.detach()",
        ),
        keras(
            "adv = goal - ops.squeeze(self.b(x), 1)",
            "surprise = -ops.log_softmax(self.a(x))[:, 0]",
            "return ops.square(adv) / 2 + 0.01 * surprise * ops.stop_gradient(adv)",
        ),
        ("ops.stop_gradient(adv)", "adv"),
        inputs={"x": "r.normal(4, 8)", "goal": "20 * r.normal(4)"},
        weights={"b": (8, 1)},
    ),
]
