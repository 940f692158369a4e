"""Losses whose conventions differ away from the usual inputs."""

from kit import Case, keras, linen, nnx, torch

SOFT = {"x": "r.normal(4, 8)", "y": "np.eye(4, 8) * 0.5 + 0.0625"}

CASES = [
    Case(
        "positive-weight-on-sample",
        "pos_weight becomes a weight on the whole term, which is the same only for hard labels.",
        torch(
            "return F.binary_cross_entropy_with_logits(self.a(x), y.detach(), pos_weight=torch.tensor(3.0))"
        ),
        torch(
            "z, t = self.a(x), y.detach()", "return (3 * t * F.softplus(-z) + (1 - t) * F.softplus(z)).mean()"
        ),
        ("(3 * t * F.softplus(-z) + (1 - t) * F.softplus(z))", "((1 + 2 * t) * (F.softplus(z) - t * z))"),
        inputs={"x": "r.normal(4, 8)", "y": "r.ints(0, 2, 4, 8) * 1.0"},
        witness={"y": "v * 0.9"},
    ),
    Case(
        "probabilities-renormalised",
        "Keras divides probabilities by their sum, which shows in their gradient.",
        torch("return -(y * p.clamp(min=1e-7).log()).sum(1)"),
        keras("return -ops.einsum('bc,bc->b', y, ops.log(ops.maximum(p, 1e-7)))"),
        (
            "-ops.einsum('bc,bc->b', y, ops.log(ops.maximum(p, 1e-7)))",
            "keras.losses.categorical_crossentropy(y, p)",
        ),
        inputs={"p": "(u := r.uniform(0.2, 1, 4, 8)) / u.sum(1, keepdims=True)", "y": SOFT["y"]},
    ),
    Case(
        "labels-assumed-to-sum-to-one",
        "The cross-entropy is logsumexp minus a dot product, which needs labels that sum to one.",
        torch("return F.cross_entropy(self.a(x), y.detach(), reduction='none')"),
        nnx(
            "z, t = self.a(x), jax.lax.stop_gradient(y)",
            "return jax.nn.logsumexp(z, 1) * t.sum(1) - jnp.sum(t * z, 1)",
        ),
        (" * t.sum(1)", ""),
        inputs=SOFT,
        witness={"y": "v * 2"},
    ),
    Case(
        "angular-margin-past-pi",
        "ArcFace's fallback for angles beyond pi minus the margin is missing.",
        torch(
            "c = F.cosine_similarity(x, centre)",
            "inside = c > math.cos(math.pi - 0.5)",
            "return 30 * torch.where(inside, torch.cos(c.acos() + 0.5), c - 0.5 * math.sin(0.5))",
        ),
        torch(
            "c = (F.normalize(x) * F.normalize(centre)).sum(1)",
            "phi = c * math.cos(0.5) - (1 - c * c).sqrt() * math.sin(0.5)",
            "return 30 * phi.where(c > -math.cos(0.5), c - math.sin(0.5) / 2)",
        ),
        (".where(c > -math.cos(0.5), c - math.sin(0.5) / 2)", ""),
        inputs={"x": "r.normal(4, 8)", "centre": "x + 0.4 * r.normal(4, 8)"},
        witness={"x": "-v"},
    ),
    Case(
        "log-error-floor",
        "Keras floors both arguments of the squared log error, so negative predictions lose their gradient.",
        keras("return keras.losses.mean_squared_logarithmic_error(y, p)"),
        torch("return (p.clamp(min=1e-7).log1p() - y.clamp(min=1e-7).log1p()).square().mean(1)"),
        ("p.clamp(min=1e-7)", "p"),
        inputs={"p": "r.uniform(0.1, 0.9, 4, 8)", "y": "r.uniform(0.1, 3, 4, 8)"},
        witness={"p": "-v"},
    ),
    Case(
        "z-loss-not-squared-mean",
        "The z-loss squares the mean log partition, not each one; its factor is 1e-4.",
        torch("z = self.a(x)", "return F.cross_entropy(z, y) + 1e-4 * z.logsumexp(1).square().mean()"),
        linen(
            "z = self.a(x)",
            "log_z = nn.logsumexp(z, 1)",
            "return jnp.mean(log_z - z[jnp.arange(4), y]) + 1e-4 * jnp.mean(log_z**2)",
        ),
        ("jnp.mean(log_z**2)", "jnp.mean(log_z) ** 2"),
        inputs={"x": "r.normal(4, 8)", "y": "r.ints(0, 8, 4)"},
        witness={"x": "v * 100"},
    ),
    Case(
        "log-cosh-one-sided",
        "The stable form of log cosh lacks the absolute value, and overflows for errors below -44.",
        keras("return keras.losses.log_cosh(y, self.a(x))"),
        torch(
            "d = (self.a(x) - y).abs()", "return (d + torch.log1p(torch.exp(-2 * d)) - math.log(2)).mean(1)"
        ),
        (".abs()", ""),
        inputs={"x": "r.normal(4, 8)", "y": "r.normal(4, 8)"},
        witness={"y": "v * 50"},
    ),
    Case(
        "stirling-term-missing",
        "The Poisson loss drops Stirling's term, which is zero for counts up to one.",
        torch("return F.poisson_nll_loss(self.a(x), y.detach(), full=True)"),
        torch(
            "z, k = self.a(x), y.detach()",
            "n = k.clamp(min=1)",
            "rest = (k > 1) * ((n + 0.5) * n.log() - n + math.log(2 * math.pi) / 2)",
            "return (z.exp() - k * z + rest).mean()",
        ),
        (" + rest", ""),
        inputs={"x": "r.normal(4, 8)", "y": "r.ints(0, 2, 4, 8) * 1.0"},
        witness={"y": "v * 4"},
    ),
    Case(
        "triplet-without-swap",
        "The triplet loss ignores a negative that is nearer the positive than the anchor.",
        torch("return F.triplet_margin_loss(x, p, n, margin=4.0, eps=0.0, swap=True, reduction='none')"),
        linen(
            "near, far, other = (optax.safe_norm(d, 0.0, axis=1) for d in (x - p, x - n, p - n))",
            "return nn.relu(near - jnp.minimum(far, other) + 4)",
        ),
        ("jnp.minimum(far, other)", "far"),
        inputs={"x": "r.normal(4, 8)", "p": "1.5 * x", "n": "0.2 * x + 0.1 * r.normal(4, 8)"},
        witness={"n": "v * 10"},
    ),
    Case(
        "dice-smoothing-doubled",
        "The Dice smoothing is doubled with the overlap, which shows only for nearly empty masks.",
        torch("return 1 - (2 * (p * y).sum(1) + 1e-5) / (p.sum(1) + y.sum(1) + 1e-5)"),
        keras(
            "overlap, total = ops.einsum('bn,bn->b', p, y), ops.sum(p + y, 1)",
            "return 1 - 2 * (overlap + 5e-6) / (total + 1e-5)",
        ),
        ("5e-6", "1e-5"),
        inputs={"p": "r.uniform(0, 1, 2, 64)", "y": "r.uniform(0, 1, 2, 64)"},
        witness={"p": "v * 1e-5", "y": "v * 1e-5"},
    ),
]
