"""A two-task ranker: attention over the history, pairwise interactions and a mixture of experts."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

TASKS = ("click", "watch")


class Ranker(nnx.Module):
    def __init__(self, rngs, dim=8, hidden=12, experts=3):
        self.users = nnx.Embed(11, dim, rngs=rngs)
        self.items = nnx.Embed(23, dim, rngs=rngs)
        self.bottom = nnx.Sequential(
            nnx.Linear(3, dim, rngs=rngs), nnx.BatchNorm(dim, use_running_average=True, rngs=rngs), nnx.selu
        )
        self.relevance = nnx.Linear(dim, dim, use_bias=False, rngs=rngs)
        width = 4 * dim + 6
        self.experts = nnx.Einsum("bi,eio->beo", (experts, width, hidden), (experts, hidden), rngs=rngs)
        self.gates = nnx.Dict({task: nnx.Linear(width, experts, rngs=rngs) for task in TASKS})
        self.towers = nnx.Dict({task: nnx.Linear(hidden, 1, rngs=rngs) for task in TASKS})

    def interest(self, candidate, history):
        seen = self.items(history)
        scores = seen @ self.relevance(candidate) / np.sqrt(len(candidate))
        return jax.nn.softmax(scores, where=history > 0) @ seen

    def __call__(self, user, item, history, counts):
        candidate = self.items(item)
        interest = jax.vmap(self.interest)(candidate, history)
        fields = jnp.stack([self.users(user), candidate, interest, self.bottom(counts / 100 - 1)], axis=1)
        pairs = jnp.einsum("bid,bjd->bij", fields, fields)[:, *np.triu_indices(4, 1)]
        x = jnp.concatenate([jax.lax.collapse(fields, 1), pairs], axis=1)
        opinions = nnx.leaky_relu(self.experts(x), 0.1)

        def logit(task):
            return self.towers[task](jnp.einsum("be,beo->bo", nnx.softmax(self.gates[task](x)), opinions))[
                :, 0
            ]

        click = nnx.sigmoid(logit("click"))
        return {
            "click": click,
            "watch": jax.lax.stop_gradient(click) * nnx.softplus(logit("watch")),
            "query": interest / jnp.linalg.norm(interest, axis=1, keepdims=True),
        }


def build():
    model, rng = Ranker(nnx.Rngs(0)), np.random.default_rng(0)
    moved = jax.tree.map(lambda p: p + rng.uniform(-0.2, 0.2, p.shape).astype("f"), nnx.state(model))
    nnx.update(model, moved)
    return model
