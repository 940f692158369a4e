"""Embeddings, features and ranking."""

from kit import Case, keras, linen, nnx, numpy, onnx, torch

IDS = {"ids": "np.array([[1, 2, 2, 0], [3, 4, 5, 0]])"}

CASES = [
    Case(
        "padding-row-learns",
        "The padding row, zero in the table, receives a gradient.",
        torch("return self.a(self.table(ids).sum(1))", init="self.table = nn.Embedding(6, 8, padding_idx=0)"),
        nnx(
            "e = self.table(ids)",
            "e = jnp.where(ids[..., None] == 0, jax.lax.stop_gradient(e), e)",
            "return self.a(e.sum(1))",
            init="self.table = nnx.Embed(6, 8, rngs=rngs)",
        ),
        ("jax.lax.stop_gradient(e)", "e"),
        inputs=IDS,
    ),
    Case(
        "gradient-by-frequency",
        "The table's gradient is not divided by how often an id occurs.",
        torch("return self.a(F.embedding(ids, self.table, scale_grad_by_freq=True))"),
        torch(
            "e = self.table[ids]",
            "count = torch.bincount(ids.flatten())[ids][..., None]",
            "return self.a(e.detach() + (e - e.detach()) / count)",
        ),
        ("e.detach() + (e - e.detach()) / count", "e"),
        inputs=IDS,
        weights={"table": "r.normal(6, 8)"},
    ),
    Case(
        "factorisation-assumes-binary",
        "The machine's self term uses x for x squared, which holds for features of 0 and 1.",
        torch("pairs = (self.v @ self.v.T).triu(1)", "return torch.einsum('bi,ij,bj->b', x, pairs, x)"),
        linen("return 0.5 * jnp.sum((x @ self.v) ** 2 - x**2 @ self.v**2, 1)"),
        ("x**2 @", "x @"),
        inputs={"x": "r.ints(0, 2, 4, 8) * 1.0"},
        weights={"v": "r.normal(8, 3)"},
    ),
    Case(
        "bucket-boundary-side",
        "A value on a boundary goes to the lower bucket; Keras puts it in the upper one.",
        keras("return ops.take(self.table, ops.digitize(age, np.array([18, 35, 65], 'float32')), axis=0)"),
        torch("return self.table[torch.bucketize(age, torch.tensor([18.0, 35.0, 65.0]), right=True)]"),
        (", right=True", ""),
        inputs={"age": "np.append(r.uniform(10, 80, 31), 35)"},
        weights={"table": "r.normal(4, 3)"},
    ),
    Case(
        "sampling-correction-on-rows",
        "The log Q correction is taken per query, not per item; uniform frequencies hide it.",
        torch("return F.cross_entropy(self.a(x) @ self.b(x).T - q.log()[None], torch.arange(4))"),
        torch(
            "z = torch.addmm(-torch.log(q), self.a(x), self.b(x).t())",
            "return (z.logsumexp(1) - z.diagonal()).mean()",
        ),
        ("-torch.log(q)", "-torch.log(q)[:, None]"),
        inputs={"x": "r.normal(4, 8)", "q": "np.full(4, 0.01)"},
    ),
    Case(
        "click-loss-from-probabilities",
        "The loss is taken from clipped probabilities, so confident mistakes stop costing.",
        torch("return F.binary_cross_entropy_with_logits(self.a(x), y.float(), reduction='none').mean(1)"),
        keras(
            "z, label = self.a(x), ops.cast(y, 'float32')",
            "return keras.losses.binary_crossentropy(label, z, from_logits=True)",
        ),
        ("z, from_logits=True", "1 / (1 + ops.exp(-z))"),
        inputs={"x": "r.normal(4, 8)", "y": "r.ints(0, 2, 4, 8)"},
        witness={"x": "v * 30"},
    ),
    Case(
        "count-feature-negative",
        "Negative counts, which mark missing values, are mirrored and not zeroed before the logarithm.",
        torch("return self.a(torch.log1p(x.clamp(min=0)))"),
        onnx("return self.a(torch.log1p(torch.relu(x)))"),
        ("torch.relu", "torch.abs"),
        inputs={"x": "r.ints(1, 50, 4, 8) * 1.0"},
        witness={"x": "-v"},
        keep=True,
    ),
    Case(
        "linear-gain",
        "DCG's gain is the relevance itself, not 2 ** relevance - 1; the given labels are 0 and 1.",
        torch(
            "ranked = rel.gather(1, x.argsort(dim=1, descending=True, stable=True))",
            "return ((2**ranked - 1) / torch.log2(torch.arange(8) + 2.0)).sum(1)",
        ),
        numpy(
            "gain = np.exp2(rel) - 1",
            "rank = np.argsort(np.argsort(-x, 1, kind='stable'), 1)",
            "return np.sum(gain / np.log2(rank + 2).astype(np.float32), 1)",
        ),
        ("np.exp2(rel) - 1", "rel"),
        inputs={"x": "r.normal(4, 8)", "rel": "r.ints(0, 2, 4, 8) * 1.0"},
        witness={"rel": "v * 3"},
        keep=True,
    ),
    Case(
        "cross-layer-uses-latest",
        "The second cross layer multiplies by its own input, not the first; small weights hide it.",
        torch("h = x", "for w in (self.w1, self.w2):", "    h = x * (h @ w) + h", "return h"),
        keras("first = x * (1 + ops.matmul(x, self.w1))", "return first + x * ops.matmul(first, self.w2)"),
        ("first + x *", "first + first *"),
        weights={"w1": "1e-5 * r.normal(8, 8)", "w2": "1e-5 * r.normal(8, 8)"},
        witness={"x": "v * 1e4"},
    ),
    Case(
        "seen-items-zeroed",
        "Seen items get a score of zero, so they return to the list when the others are negative.",
        torch(
            "score = x @ self.items",
            "return score, (-score).masked_fill(seen, torch.inf).sort(stable=True).indices[:, :2]",
        ),
        torch(
            "score = torch.mm(x, self.items)",
            "order = torch.where(seen, -torch.inf, score).argsort(dim=1, descending=True, stable=True)",
            "return score, order[:, :2]",
        ),
        ("torch.where(seen, -torch.inf, score)", "(score * ~seen)"),
        inputs={"x": "r.uniform(0, 1, 4, 8)", "seen": "np.eye(4, 6, dtype=bool)"},
        weights={"items": "r.uniform(0, 1, 8, 6)"},
        witness={"x": "-v"},
        keep=True,
    ),
]
