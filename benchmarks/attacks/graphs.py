"""Message passing and molecules."""

from kit import Case, keras, linen, nnx, torch

EDGES = {"x": "r.normal(4, 8)", "src": "np.array([0, 1, 2, 3, 0, 2, 1, 3])", "dst": "np.arange(8) // 2"}
DENSE = {"x": "r.normal(4, 8)", "adj": "(u := r.uniform(0.3, 1, 4, 4)) + u.T"}

CASES = [
    Case(
        "scatter-max-includes-zero",
        "The maximum over neighbours includes the zeros of its buffer; the features are positive.",
        torch("return self.a(torch.stack([x[src[dst == i]].amax(0) for i in range(4)]))"),
        torch(
            "index = dst[:, None].expand(-1, 8)",
            "return self.a(torch.full_like(x, -torch.inf).scatter_reduce(0, index, x[src], 'amax'))",
        ),
        ("full_like(x, -torch.inf)", "zeros_like(x)"),
        inputs=EDGES | {"x": "r.uniform(0.1, 1, 4, 8)"},
        witness={"x": "-v"},
    ),
    Case(
        "edge-softmax-global-shift",
        "Edge scores are shifted by the graph's maximum, so a quiet node's weights underflow.",
        torch(
            "score = x[src] @ self.att",
            "mix = torch.where(dst == torch.arange(4)[:, None], score, -torch.inf).softmax(1)",
            "return mix @ self.a(x)[src]",
        ),
        nnx(
            "score = x[src] @ self.att[...]",
            "e = jnp.exp(score - jax.lax.stop_gradient(jax.ops.segment_max(score, dst, 4)[dst]))",
            "w = e / jax.ops.segment_sum(e, dst, 4)[dst]",
            "return jax.ops.segment_sum(w[:, None] * self.a(x)[src], dst, 4)",
        ),
        ("jax.ops.segment_max(score, dst, 4)[dst]", "score.max()"),
        inputs=EDGES,
        weights={"att": "0.2 * r.normal(8)"},
        witness={"x": "v * [[400], [1], [1], [-400]]"},
    ),
    Case(
        "weighted-degree-floor",
        "The guard for isolated nodes floors the degree at one, which is wrong for light edges.",
        torch(
            "degree = adj.sum(1, keepdim=True)", "return adj @ self.a(x) / degree.masked_fill(degree == 0, 1)"
        ),
        linen(
            "total = jnp.sum(adj, 1)",
            "return jnp.einsum('ij,jf->if', adj / jnp.where(total == 0, 1, total)[:, None], self.a(x))",
        ),
        ("jnp.where(total == 0, 1, total)", "jnp.maximum(total, 1)"),
        inputs=DENSE,
        witness={"adj": "v / 10"},
    ),
    Case(
        "repeated-index-overwrites",
        "Indexed += keeps one of two messages to a node; the lost one has weight zero.",
        torch("return torch.zeros(4, 8).index_add(0, dst, self.a(x)[src] * w[:, None])"),
        torch(
            "out, sent = x.new_zeros(4, 8), w.unsqueeze(1) * self.a(x[src])",
            "out.index_put_((dst,), sent, accumulate=True)",
            "return out",
        ),
        ("out.index_put_((dst,), sent, accumulate=True)", "out[dst] += sent"),
        inputs=EDGES
        | {"src": "np.array([1, 2, 3, 0, 1])", "dst": "np.array([0, 0, 1, 2, 3])", "w": "np.arange(5) / 4"},
        witness={"w": "v + 1"},
    ),
    Case(
        "gin-epsilon-scope",
        "GIN's 1 + eps, with eps zero at first, scales the neighbours too.",
        torch("return self.a((1 + self.eps) * x + adj @ x)"),
        keras("return self.a(ops.matmul(adj + ops.eye(4) * (1 + self.eps), x))"),
        ("adj + ops.eye(4)", "(adj + ops.eye(4))"),
        inputs=DENSE,
        weights={"eps": "np.zeros(1)"},
    ),
    Case(
        "cosine-cutoff-revives",
        "The cosine cutoff rises again beyond its radius.",
        torch("return self.a(0.5 * (torch.cos(d * math.pi / 5) + 1) * (d < 5))"),
        torch("return self.a(torch.cos(d.clamp(max=5) * (math.pi / 10)).square())"),
        ("d.clamp(max=5)", "d"),
        inputs={"d": "r.uniform(0.8, 2.4, 4, 8)"},
        witness={"d": "v * 4"},
    ),
    Case(
        "in-degree-for-out-degree",
        "Columns are summed for rows, which a symmetric graph hides except in the edges' gradient.",
        torch("scale = adj.sum(1).rsqrt()", "return (scale[:, None] * adj * scale) @ self.a(x)"),
        nnx("s = jax.lax.rsqrt(adj.sum(axis=-1))[:, None]", "return s * (adj @ (s * self.a(x)))"),
        ("axis=-1", "axis=0"),
        inputs=DENSE,
    ),
    Case(
        "minimum-image-wraps-once",
        "A displacement is brought back by at most one box length.",
        torch("d = x[:, None] - x", "return (d - 4 * torch.round(d / 4)).square().sum(-1)"),
        torch(
            "d = x.unsqueeze(1) - x.unsqueeze(0)",
            "d = (d + 2) % 4 - 2",
            "return torch.einsum('ijk,ijk->ij', d, d)",
        ),
        ("(d + 2) % 4 - 2", "torch.where(d.abs() > 2, d - 4 * d.sign(), d)"),
        inputs={"x": "r.uniform(0, 4, 5, 3)"},
        witness={"x": "v * 4"},
        dtype="float64",
    ),
    Case(
        "ball-projection-whole-tensor",
        "clip_by_norm without axes shrinks all nodes together once their joint norm passes one.",
        torch("return torch.renorm(x @ self.w, 2, 0, 1.0)"),
        keras("return tf.clip_by_norm(ops.matmul(x, self.w), 1.0, axes=[1])"),
        (", axes=[1]", ""),
        weights={"w": "0.01 * r.normal(8, 4)"},
        witness={"x": "v * 20"},
    ),
    Case(
        "pooling-gate-by-size",
        "Top-k pooling ranks nodes by the size of their score; the given scores are positive.",
        torch(
            "score = x @ self.p / self.p.norm()",
            "index = score.argsort(descending=True, stable=True)[:2]",
            "return x[index] * score[index].tanh()[:, None], index",
        ),
        keras(
            "score = tf.linalg.matvec(x, tf.math.l2_normalize(self.p))",
            "index = tf.argsort(score, direction='DESCENDING')[:2]",
            "return tf.gather(x * tf.tanh(score)[:, None], index), tf.cast(index, tf.int64)",
        ),
        ("argsort(score", "argsort(tf.abs(score)"),
        inputs={"x": "r.uniform(0, 0.5, 6, 8)"},
        weights={"p": "r.uniform(0.1, 1, 8)"},
        witness={"x": "-v"},
    ),
]
