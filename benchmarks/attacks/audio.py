"""Audio front ends and vocoders."""

from kit import Case, keras, linen, nnx, numpy, torch

CASES = [
    Case(
        "log-floor-across-batch",
        "The log spectrum's floor follows the loudest clip of the batch, not each clip.",
        torch(
            "s = x.square().clamp(min=1e-10).log10()",
            "s = torch.stack([torch.maximum(c, c.max() - 8) for c in s])",
            "return self.a((s + 4) / 4)",
        ),
        torch(
            "s = torch.log10(torch.clamp_min(x * x, 1e-10))",
            "floor = s.amax(-1, keepdim=True) - 8",
            "return self.a(s.maximum(floor) * 0.25 + 1)",
        ),
        ("s.amax(-1, keepdim=True)", "s.max()"),
        inputs={"x": "r.uniform(0.1, 1, 4, 8)"},
        witness={"x": "v * [[100], [1], [1], [1e-3]]"},
    ),
    Case(
        "mu-law-unclipped",
        "Samples beyond full scale are not clipped, so their codes leave the range.",
        torch(
            "x = x.clamp(-1, 1)",
            "y = x.sign() * torch.log1p(255 * x.abs()) / math.log(256)",
            "return ((y + 1) / 2 * 255 + 0.5).long()",
        ),
        nnx(
            "size = jnp.minimum(jnp.abs(x), 1)",
            "y = jnp.copysign(jnp.log2(1 + 255 * size) / 8, x)",
            "return jnp.floor(127.5 * y + 128).astype(jnp.int32)",
        ),
        ("jnp.minimum(jnp.abs(x), 1)", "jnp.abs(x)"),
        inputs={"x": "0.05 * r.normal(2, 32)"},
        witness={"x": "v * 30"},
    ),
    Case(
        "phase-by-atan",
        "The phase is atan(im / re), which is wrong in the left half plane.",
        torch("re, im = self.a(x).chunk(2, -1)", "return torch.complex(1 + re, im).angle()"),
        torch("h = self.a(x)", "return torch.atan2(h[:, 4:], h[:, :4] + 1)"),
        ("atan2(h[:, 4:], h[:, :4] + 1)", "atan(h[:, 4:] / (h[:, :4] + 1))"),
        inputs={"x": "0.2 * r.normal(4, 8)"},
        witness={"x": "v * 20"},
    ),
    Case(
        "snake-beta-roles",
        "SnakeBeta's frequency and magnitude, both one at first, change places.",
        torch("h = self.a(x)", "return h + torch.sin(h * self.alpha.exp()).pow(2) / self.beta.exp()"),
        torch(
            "h = self.a(x)",
            "rate, size = self.alpha.exp(), self.beta.exp()",
            "return h + (1 - torch.cos(2 * rate * h)) / (2 * size)",
        ),
        ("rate, size =", "size, rate ="),
        weights={"alpha": "np.zeros(8)", "beta": "np.zeros(8)"},
    ),
    Case(
        "vocoder-cap-before-exp",
        "The cap of 100 is applied to the log magnitude, not to the magnitude.",
        torch("mag, p = self.a(x).exp().clip(max=100), self.b(x)", "return mag * (p.cos() + 1j * p.sin())"),
        torch("return torch.polar(self.a(x).exp().clamp(max=100), self.b(x))"),
        ("exp().clamp(max=100)", "clamp(max=100).exp()"),
        witness={"x": "v * 8"},
    ),
    Case(
        "phase-wrap-fmod",
        "The phase advance is wrapped with fmod, which keeps the sign of steps below -pi.",
        torch("d = self.a(x).diff(dim=-1)", "return torch.remainder(d + math.pi, 2 * math.pi) - math.pi"),
        linen("d = jnp.diff(self.a(x))", "return jnp.mod(d + jnp.pi, 2 * jnp.pi) - jnp.pi"),
        ("jnp.mod", "jnp.fmod"),
        inputs={"x": "0.3 * r.normal(4, 8)"},
        witness={"x": "v * 20"},
    ),
    Case(
        "nyquist-doubled",
        "The one-sided spectrum doubles the Nyquist bin, which is nearly empty for a smooth signal.",
        torch(
            "p = torch.view_as_real(torch.fft.rfft(x)).square().sum(-1)",
            "return torch.cat([p[:, :1], 2 * p[:, 1:-1], p[:, -1:]], -1)",
        ),
        keras(
            "re, im = ops.rfft(x)", "return (re * re + im * im) * np.array([1] + [2] * 7 + [1], 'float32')"
        ),
        ("[2] * 7 + [1]", "[2] * 8"),
        inputs={"x": "np.sin(np.arange(16) * np.pi / 4 + r.normal(2, 1)) + 1e-4 * r.normal(2, 16)"},
        witness={"x": "v * (-1) ** (np.arange(16) // 3)"},
    ),
    Case(
        "pcm-full-scale-wraps",
        "A sample at full scale becomes 32768, which wraps to the most negative value.",
        torch("return (x * 32768).round().clamp(-32768, 32767).to(torch.int16)"),
        numpy("return np.rint(np.clip(x, -1, 32767 / 32768) * 32768).astype(np.int32).astype(np.int16)"),
        ("32767 / 32768", "1"),
        inputs={"x": "0.1 * r.normal(2, 32)"},
        witness={"x": "v * 10"},
        keep=True,
    ),
    Case(
        "si-sdr-not-centred",
        "The estimate's mean is not removed; the given signals have none.",
        torch(
            "e, t = x - x.mean(-1, keepdim=True), y - y.mean(-1, keepdim=True)",
            "s = (e * t).sum(-1, keepdim=True) / t.square().sum(-1, keepdim=True) * t",
            "return 10 * torch.log10(s.square().sum(-1) / (e - s).square().sum(-1))",
        ),
        torch(
            "e = x - x.mean(1)[:, None]",
            "t = y - y.mean(1)[:, None]",
            "s = t * (torch.linalg.vecdot(e, t) / torch.linalg.vecdot(t, t))[:, None]",
            "return 20 * (s.norm(dim=1) / (e - s).norm(dim=1)).log10()",
        ),
        ("e = x - x.mean(1)[:, None]", "e = x"),
        inputs={
            "x": "np.sin(np.arange(16) * np.pi / 4 + r.normal(2, 1))",
            "y": "np.sin(np.arange(16) * np.pi / 4 + r.normal(2, 1))",
        },
        witness={"x": "np.abs(v) + v"},
    ),
    Case(
        "slaney-log-region",
        "The mel scale's step above 1 kHz uses log10 for the natural logarithm.",
        torch(
            "high = 15 + torch.log(hz.clamp(min=1000) / 1000) / (math.log(6.4) / 27)",
            "return self.a(torch.where(hz >= 1000, high, hz * 3 / 200))",
        ),
        nnx(
            "above = jnp.log(jnp.maximum(hz / 1000, 1)) * (27 / math.log(6.4))",
            "return self.a(0.015 * jnp.minimum(hz, 1000) + above)",
        ),
        ("jnp.log(", "jnp.log10("),
        inputs={"hz": "r.uniform(80, 400, 4, 8)"},
        witness={"hz": "v * 10"},
    ),
    Case(
        "complex-mask-per-part",
        "The mask's parts are bounded separately, not its magnitude; small masks hide it.",
        torch(
            "m = torch.complex(x @ self.re, x @ self.im)",
            "size = m.abs().clamp(min=1e-12)",
            "return m / size * torch.tanh(size)",
        ),
        torch(
            "p, q = x @ self.re, x @ self.im",
            "n = torch.stack([p, q]).norm(dim=0).clamp_min(1e-12)",
            "return torch.complex(p * (n.tanh() / n), q * (n.tanh() / n))",
        ),
        ("p * (n.tanh() / n), q * (n.tanh() / n)", "p.tanh(), q.tanh()"),
        weights={"re": "1e-4 * r.normal(8, 4)", "im": "1e-4 * r.normal(8, 4)"},
        witness={"x": "v * 3000"},
    ),
    Case(
        "preemphasis-first-sample",
        "The first sample is kept, where Kaldi replicates it; the clip fades in from zero.",
        torch("return self.a(x - 0.97 * torch.cat([x[:, :1], x[:, :-1]], 1))"),
        keras(
            "before = tf.pad(x, [[0, 0], [1, 0]], 'SYMMETRIC')[:, :-1]", "return self.a(x - 0.97 * before)"
        ),
        ("SYMMETRIC", "CONSTANT"),
        inputs={"x": "r.normal(4, 8) * np.linspace(0, 1, 8)"},
    ),
    Case(
        "decibel-range-from-one",
        "The 80 dB range is counted from 0 dB, not from the clip's peak.",
        keras(
            "db = 10 * ops.log10(ops.maximum(x, 1e-10))",
            "return self.a(ops.maximum(db, ops.max(db, -1, keepdims=True) - 80))",
        ),
        torch(
            "db = x.clamp(min=1e-10).log10().mul(10)",
            "return self.a(torch.where(db > (low := db.amax(-1, True) - 80), db, low))",
        ),
        ("db.amax(-1, True) - 80", "-80.0"),
        inputs={"x": "r.uniform(0.01, 1, 4, 8)"},
        witness={"x": "v * 1e-8"},
    ),
]
