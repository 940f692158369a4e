"""An activity classifier: parallel convolutions, Flax's LSTM and GRU cells, and attention pooling."""

import jax
import jax.numpy as jnp
from data import checkpoint
from flax import linen as nn
from flax.traverse_util import unflatten_dict


class Bank(nn.Module):
    @nn.compact
    def __call__(self, x):
        branches = [
            nn.Conv(3, (2,), name="narrow")(x),
            nn.Conv(3, (5,), name="wide")(x),
            nn.Conv(3, (1,), name="pooled")(nn.max_pool(x, (3,), padding="SAME")),
        ]
        return jnp.concatenate([x, *map(nn.elu, branches)], axis=-1)


class Classifier(nn.Module):
    dropout: float = 0.0

    @nn.compact
    def __call__(self, readings):
        x = Bank(name="bank")(readings)
        ahead = nn.RNN(nn.OptimizedLSTMCell(6, name="ahead"))
        behind = nn.RNN(nn.OptimizedLSTMCell(6, name="behind"))
        x = nn.Bidirectional(ahead, behind)(x)
        x = nn.RNN(nn.GRUCell(10, name="gru"))(x)
        weights = nn.softmax(nn.Dense(2, use_bias=False, name="score")(x), axis=1)
        summary = jax.vmap(lambda w, states: (w.T @ states).ravel())(weights, x)
        return nn.Dense(5, name="classes")(nn.Dropout(self.dropout, deterministic=False)(summary))


def build():
    return Classifier(), {"params": unflatten_dict(jax.tree.map(jnp.asarray, checkpoint()), sep="/")}
