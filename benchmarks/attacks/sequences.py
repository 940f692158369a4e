"""State-space, recurrent and spiking models."""

from kit import Case, keras, linen, nnx, torch

SERIES = {"x": "r.normal(2, 6, 8)"}
SCAN = """
def scan(gate, h):
    for n in 1, 2, 4:
        h = h + gate * F.pad(h[:, :-n], (0, 0, n, 0))
        gate = gate * F.pad(gate[:, :-n], (0, 0, n, 0), value=1.0)
    return h
"""

CASES = [
    Case(
        "hold-for-euler-input",
        "The input matrix is discretised by Euler's rule, not by the hold; small steps hide it.",
        torch("rate = -self.log_rate.exp()", "return (torch.expm1(dt * rate) / rate * self.a(x)).cumsum(1)"),
        torch(
            "decay = torch.exp(self.log_rate)",
            "gain = -torch.special.expm1(-decay * dt) / decay",
            "return torch.ones(6, 6).tril() @ (self.a(x) * gain)",
        ),
        ("-torch.special.expm1(-decay * dt) / decay", "dt"),
        inputs=SERIES | {"dt": "r.uniform(1e-4, 1e-3, 2, 6, 1)"},
        weights={"log_rate": "r.uniform(-5, -4, 8)"},
        witness={"dt": "v * 1e4"},
    ),
    Case(
        "poles-not-kept-stable",
        "The poles' real parts are mirrored, where the reference clips them below zero.",
        torch(
            "pole = torch.complex(self.re.clamp(max=-1e-4), self.im)",
            "return x @ torch.exp(pole[:, None] * torch.arange(6) * 0.1).real",
        ),
        nnx(
            "t = jnp.arange(6) / 10",
            "re = jnp.minimum(self.re[...], -1e-4)",
            "return x @ (jnp.exp(jnp.outer(re, t)) * jnp.cos(jnp.outer(self.im[...], t)))",
        ),
        ("jnp.minimum(self.re[...], -1e-4)", "-jnp.abs(self.re[...])"),
        weights={"re": "np.full(8, -0.5)", "im": "np.pi * np.arange(8)"},
        witness={"re": "-v"},
    ),
    Case(
        "scan-by-division",
        "The scan divides by the cumulative decay plus an epsilon, which fails for fast decays.",
        torch(
            "keep, h, out = F.logsigmoid(self.a(x) + 3).exp(), 0, []",
            "for t in range(6):",
            "    h = keep[:, t] * h + x[:, t]",
            "    out.append(h)",
            "return torch.stack(out, 1)",
        ),
        torch("keep = torch.sigmoid(self.a(x) + 3)", "return scan(keep, x)", top=SCAN),
        ("return scan(keep, x)", "return keep.cumprod(1) * (x / (keep.cumprod(1) + 1e-12)).cumsum(1)"),
        inputs=SERIES,
        witness={"a.bias": "v - 10"},
    ),
    Case(
        "cell-clip-only-read",
        "The cell is clipped where it is read, and carried on unclipped.",
        torch(
            "c, out = 0, []",
            "for u in x.unbind(1):",
            "    c = (self.a(u).sigmoid() * c + self.b(u)).clamp(-10, 10)",
            "    out.append(c)",
            "return torch.stack(out, 1)",
        ),
        keras(
            "keep, new, cells = ops.sigmoid(self.a(x)), self.b(x), [0.0]",
            "for t in range(6):",
            "    cells.append(ops.clip(keep[:, t] * cells[-1] + new[:, t], -10, 10))",
            "return ops.stack(cells[1:], 1)",
        ),
        (
            "ops.clip(keep[:, t] * cells[-1] + new[:, t], -10, 10))\n        return ops.stack(cells[1:], 1)",
            "keep[:, t] * cells[-1] + new[:, t])\n        return ops.clip(ops.stack(cells[1:], 1), -10, 10)",
        ),
        inputs=SERIES,
        witness={"x": "v * 15"},
    ),
    Case(
        "learnt-states-swapped",
        "The learnt initial hidden and cell states, both zero, change places.",
        torch(
            "return self.rnn(x, (self.hidden.repeat(1, 2, 1), self.cell.repeat(1, 2, 1)))[0]",
            init="self.rnn = nn.LSTM(8, 4, batch_first=True)",
        ),
        torch(
            "state = tuple(s.expand(1, 2, 4).contiguous() for s in (self.hidden, self.cell))",
            "return self.rnn(x.transpose(0, 1), state)[0].transpose(0, 1)",
            init="self.rnn = nn.LSTM(8, 4)",
        ),
        ("(self.hidden, self.cell)", "(self.cell, self.hidden)"),
        inputs=SERIES,
        weights={"hidden": "np.zeros(4)", "cell": "np.zeros(4)"},
    ),
    Case(
        "matrix-memory-normaliser",
        "mLSTM's normaliser max(|n|, 1) lacks the absolute value.",
        torch(
            "score = (self.a(x) @ self.b(x).mT / 8).tril()",
            "return score @ x / score.sum(-1, keepdim=True).abs().clamp(min=1)",
        ),
        linen(
            "s = jnp.einsum('btd,bsd->bts', self.a(x), self.b(x)) * jnp.tri(6) / 8",
            "return jnp.einsum('bts,bsd->btd', s / jnp.maximum(jnp.abs(s.sum(2)), 1)[..., None], x)",
        ),
        ("jnp.abs(s.sum(2))", "s.sum(2)"),
        inputs={"x": "0.3 * r.normal(2, 6, 8)"},
        witness={"x": "v * 15"},
    ),
    Case(
        "chunk-carry-cut",
        "The state carried between chunks passes no gradient; the memory is short.",
        torch(
            "h = torch.zeros(2, 8)",
            "for u in x.unbind(1):",
            "    h = torch.tanh(u + 0.3 * self.a(h))",
            "return h",
        ),
        nnx(
            "h = jnp.zeros((2, 8))",
            "for chunk in jnp.split(x.swapaxes(0, 1), 2):",
            "    h, _ = jax.lax.scan(lambda h, u: (jnp.tanh(0.3 * self.a(h) + u), None), h, chunk)",
            "return h",
        ),
        (", h, chunk", ", jax.lax.stop_gradient(h), chunk"),
        inputs=SERIES,
    ),
    Case(
        "long-convolution-wraps",
        "The transform is too short, so the kernel's faint tail wraps around.",
        torch(
            "k = torch.exp(-self.rate * torch.arange(8))",
            "return F.conv1d(F.pad(x, (7, 0))[:, None], k.flip(0)[None, None])[:, 0]",
        ),
        torch(
            "k, n = torch.exp(torch.arange(8) * -self.rate), 16",
            "return torch.fft.irfft(torch.fft.rfft(x, n) * torch.fft.rfft(k, n), n)[:, :8]",
        ),
        (", 16", ", 12"),
        weights={"rate": "np.full(1, 3.0)"},
        witness={"rate": "v / 10"},
    ),
    Case(
        "instance-norm-undone-in-order",
        "RevIN's affine map is undone in the wrong order; it starts as the identity.",
        torch(
            "mean = x.mean(1, keepdim=True)",
            "return (self.a((x - mean) * self.gain + self.shift) - self.shift) / self.gain + mean",
        ),
        keras(
            "mean = ops.mean(x, 1, keepdims=True)",
            "y = self.a(self.shift + self.gain * (x - mean))",
            "return mean + y / self.gain - self.shift / self.gain",
        ),
        ("self.shift / self.gain", "self.shift"),
        inputs=SERIES,
        weights={"gain": "np.ones(8)", "shift": "np.zeros(8)"},
        witness={"gain": "v * 2", "shift": "v + 0.5"},
    ),
    Case(
        "spike-reset-has-gradient",
        "The neuron's reset passes the surrogate gradient; the spikes are the same.",
        torch(
            "v, out = 0, []",
            "for u in self.a(x).unbind(1):",
            "    v = 0.5 * v + u",
            "    soft = torch.sigmoid(4 * (v - 1))",
            "    out.append((v > 1).float() + (soft - soft.detach()))",
            "    v = v * (1 - out[-1].detach())",
            "return torch.stack(out, 1)",
        ),
        torch(
            "drive, rest, out = self.a(x), 0, []",
            "for t in range(6):",
            "    v = drive[:, t] + rest / 2",
            "    soft = (4 * v - 4).sigmoid()",
            "    out.append(soft - soft.detach() + (v > 1))",
            "    rest = v.masked_fill(v > 1, 0)",
            "return torch.stack(out, 1)",
        ),
        ("v.masked_fill(v > 1, 0)", "v * (1 - out[-1])"),
        inputs=SERIES,
    ),
    Case(
        "checkpoint-after-frozen-table",
        "A re-entrant checkpoint after a frozen table gives its layer no gradient.",
        torch("return self.b(self.a(F.one_hot(ids, 8).float()).tanh())"),
        torch(
            "h = checkpoint(self.a, torch.eye(8)[ids], use_reentrant=False)",
            "return self.b(torch.tanh(h))",
            top="from torch.utils.checkpoint import checkpoint",
        ),
        ("use_reentrant=False", "use_reentrant=True"),
        inputs={"ids": "r.ints(0, 8, 2, 6)"},
    ),
    Case(
        "root-derivative-unbounded",
        "The recurrence's sqrt(1 - a^2) loses the bound on its derivative, which acts as a nears one.",
        torch(
            "u = -torch.expm1(-2 * rate.abs())",
            "slope = (4 * u.detach()).clamp(min=1e-6).rsqrt()",
            "return self.a(x) * (u.detach().sqrt() + slope * (u - u.detach()))",
        ),
        nnx(
            "return root(-jnp.expm1(-2 * jnp.abs(rate))) * self.a(x)",
            top="root = jax.custom_jvp(lambda u: jnp.sqrt(u))\n"
            "root.defjvps(lambda du, y, u: du / jnp.maximum(2 * y, 1e-3))",
        ),
        ("return root(", "return jnp.sqrt("),
        inputs={"x": "r.normal(4, 8)", "rate": "r.uniform(0.01, 0.1, 4, 8)"},
        witness={"rate": "v * 1e-6"},
    ),
]
