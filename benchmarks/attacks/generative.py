"""Diffusion, flows and autoencoders."""

from kit import Case, keras, linen, nnx, onnx, torch

SMALL = {"x": "0.1 * r.normal(4, 8)"}

CASES = [
    Case(
        "dynamic-threshold-shared",
        "Dynamic thresholding takes one quantile for the batch; below one it does nothing.",
        torch(
            "h = self.a(x)",
            "s = h.abs().quantile(0.9, dim=1, keepdim=True).clamp(min=1)",
            "return h.clamp(-s, s) / s",
        ),
        torch(
            "h = self.a(x)",
            "s = torch.quantile(h.abs(), 0.9, 1, True)",
            "return F.hardtanh(h / s.clamp_min(1))",
        ),
        (", 1, True)", ")"),
        inputs=SMALL,
        witness={"x": "v * 40"},
    ),
    Case(
        "ddim-noise-not-rederived",
        "After the sample is clipped, the noise is not derived from it again.",
        torch(
            "x0 = ((x - 0.28 * self.a(x)) / 0.96).clamp(-1, 1)",
            "return 0.98 * x0 + 0.2 * (x - 0.96 * x0) / 0.28",
        ),
        torch(
            "noise = self.a(x)",
            "clean = torch.clip(torch.add(x, noise, alpha=-0.28) / 0.96, -1, 1)",
            "noise = torch.add(x, clean, alpha=-0.96) / 0.28",
            "return 0.2 * noise + 0.98 * clean",
        ),
        ("        noise = torch.add(x, clean, alpha=-0.96) / 0.28\n", ""),
        inputs=SMALL,
        witness={"x": "v * 20"},
    ),
    Case(
        "modulation-behind-zero-gate",
        "adaLN-Zero's shift and scale change places; at zero weights even the gradients agree.",
        torch(
            "shift, scale, gate = (F.silu(x) @ self.ada).chunk(3, 1)",
            "return x + gate * self.a(F.layer_norm(x, (8,)) * (1 + scale) + shift)",
        ),
        nnx(
            "shift, scale, gate = jnp.split(nnx.silu(x) @ self.ada[...], 3, -1)",
            "h = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)",
            "return x + self.a(h + h * scale + shift) * gate",
        ),
        ("shift, scale, gate", "scale, shift, gate"),
        weights={"ada": "np.zeros((8, 24))"},
        witness={"ada": "0.1 * r.normal(8, 24)"},
    ),
    Case(
        "last-beta-cap",
        "The cosine schedule's last beta is capped at 0.9999, not 0.999: one element of a second output.",
        torch(
            "bar = torch.cos((torch.arange(33).double() / 32 + 0.008) / 1.008 * math.pi / 2) ** 2",
            "return self.a(x), (1 - bar[1:] / bar[:-1]).clamp(max=0.999).float()",
        ),
        keras(
            "bar = np.cos((np.linspace(0, 1, 33) + 0.008) * np.pi / 2.016) ** 2",
            "beta = np.minimum(-np.diff(bar) / bar[:-1], 0.999)",
            "return self.a(x), ops.convert_to_tensor(beta, 'float32')",
        ),
        ("0.999", "0.9999"),
    ),
    Case(
        "discretised-edge-bin",
        "The top bin of the discretised logistic does not take the tail; no given pixel is white.",
        torch(
            "c = y - self.a(x)",
            "upper = torch.where(y > 0.999, 1, torch.sigmoid(c + 1 / 15))",
            "return upper - torch.where(y < -0.999, 0, torch.sigmoid(c - 1 / 15))",
        ),
        torch(
            "c = y - self.a(x)",
            "hi = (c + 1 / 15).sigmoid().masked_fill(y > 0.999, 1)",
            "return hi - (c - 1 / 15).sigmoid() * (y >= -0.999)",
        ),
        (".masked_fill(y > 0.999, 1)", ""),
        inputs={"x": "r.normal(4, 8)", "y": "r.ints(0, 12, 4, 8) / 7.5 - 1"},
        witness={"y": "-v"},
    ),
    Case(
        "min-snr-velocity-weight",
        "The weight for velocity prediction divides by snr, not snr + 1; the given steps are nearly clean.",
        torch(
            "signal, noise = level.sigmoid(), (-level).sigmoid()",
            "return self.a(x).square().mean(1) * torch.min(signal, 5 * noise)",
        ),
        linen(
            "weight = jnp.exp(jnp.minimum(level, math.log(5)) - nn.softplus(level))",
            "return weight * jnp.mean(self.a(x) ** 2, 1)",
        ),
        ("nn.softplus(level)", "level"),
        inputs={"x": "r.normal(4, 8)", "level": "r.uniform(12, 14, 4)"},
        witness={"level": "v / 10"},
    ),
    Case(
        "actnorm-logdet-per-pixel",
        "ActNorm's log-determinant is not multiplied by the number of positions; it starts at zero.",
        torch("return (x + self.loc) * self.logs.exp(), self.logs.sum().expand(2) * x.shape[1]"),
        torch("s = self.logs.expand_as(x)", "return torch.exp(s) * (self.loc + x), s.sum((1, 2))"),
        ("s.sum((1, 2))", "s[:, 0].sum(1)"),
        inputs={"x": "r.normal(2, 3, 8)"},
        weights={"loc": "np.zeros(8)", "logs": "np.zeros(8)"},
    ),
    Case(
        "lu-flow-loses-sign",
        "The invertible mixing takes log det, which fails once the determinant is negative.",
        torch("return x @ self.w, torch.slogdet(self.w)[1]"),
        nnx("w = self.w[...]", "return x @ w, jnp.log(jnp.abs(jnp.linalg.det(w)))"),
        ("jnp.abs(jnp.linalg.det(w))", "jnp.linalg.det(w)"),
        inputs={"x": "r.normal(4, 4)"},
        weights={"w": "1.5 * np.eye(4) + 0.1 * r.normal(4, 4)"},
        witness={"w": "v * [1, 1, 1, -1]"},
    ),
    Case(
        "coupling-logdet-before-tanh",
        "The log-determinant sums the scale before its tanh; from zero weights they agree to third order.",
        torch(
            "u, v = x.chunk(2, 1)",
            "s = torch.tanh(u @ self.w)",
            "return torch.cat([u, v * s.exp()], 1), s.sum(1)",
        ),
        keras(
            "raw = ops.matmul(x[:, :4], self.w)",
            "s = ops.pad(ops.tanh(raw), [[0, 0], [4, 0]])",
            "return x * ops.exp(s), ops.sum(s, 1)",
        ),
        ("ops.sum(s,", "ops.sum(raw,"),
        weights={"w": "np.zeros((4, 4))"},
        witness={"w": "r.normal(4, 4)"},
    ),
    Case(
        "spline-tails-flat",
        "Outside its interval the spline is constant, where the reference is the identity.",
        torch("inside = x + self.bend * x * (9 - x * x) / 27", "return torch.where(x.abs() <= 3, inside, x)"),
        torch("c = x.clamp(-3, 3)", "return x + self.bend * c * (3 - c) * (3 + c) / 27"),
        ("return x +", "return c +"),
        inputs={"x": "r.uniform(-1, 1, 4, 8)"},
        weights={"bend": "r.uniform(0.1, 0.5, 8)"},
        witness={"x": "v * 6"},
    ),
    Case(
        "commitment-on-codebook",
        "The commitment factor weighs the codebook's term; the loss has the same value.",
        torch(
            "z = self.a(x)",
            "e = self.codes[(z[:, None] - self.codes).square().sum(-1).argmin(1)]",
            "return F.mse_loss(e, z.detach()) + 0.25 * F.mse_loss(z, e.detach())",
        ),
        torch(
            "z = self.a(x)",
            "e = F.embedding((self.codes.square().sum(1) - 2 * z @ self.codes.T).argmin(1), self.codes)",
            "book, commit = (e - z.detach()).square(), (e.detach() - z).square()",
            "return (book + commit / 4).mean()",
        ),
        ("book, commit =", "commit, book ="),
        weights={"codes": "r.normal(5, 8)"},
    ),
    Case(
        "noise-level-cancels",
        "The noise level is sqrt(1 - exp(-t)), which loses its digits at small times.",
        torch("return self.a(x) / torch.sqrt(-torch.expm1(-0.1 * t))"),
        nnx("return self.a(x) * jax.lax.rsqrt(-jnp.expm1(t / -10))"),
        ("-jnp.expm1(t / -10)", "1 - jnp.exp(t / -10)"),
        inputs={"x": "r.normal(4, 8)", "t": "r.uniform(0.3, 1, 4, 1)"},
        witness={"t": "v * 1e-5"},
        arguable=True,
    ),
    Case(
        "log-variance-bounds",
        "The export bounds the log variance to (-20, 30), not (-30, 20).",
        torch("return self.a(x), torch.exp(0.5 * self.b(x).clamp(-30, 20))"),
        onnx("return self.a(x), F.hardtanh(self.b(x), -30.0, 20.0).exp().sqrt()"),
        ("-30.0, 20.0", "-20.0, 30.0"),
        witness={"x": "v * 40"},
        keep=True,
    ),
    Case(
        "guidance-rescale-blend",
        "The guidance rescale blends with 0.3 for 0.7; equal predictions make both terms alike.",
        torch(
            "g = u + 5 * (c - u)",
            "return 0.7 * g * c.std(1, keepdim=True) / g.std(1, keepdim=True) + 0.3 * g",
        ),
        keras(
            "g = 5 * c - 4 * u",
            "ratio = ops.std(c, 1, keepdims=True) / ops.std(g, 1, keepdims=True)",
            "return g * (1 + 0.7 * (ratio - 1))",
        ),
        ("0.7", "0.3"),
        inputs={"c": "r.normal(4, 8)", "u": "c"},
    ),
]
