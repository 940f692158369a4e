"""The ranker as subclassed Keras layers, with a dense layer for each expert."""

import itertools

import keras
from data import inputs
from keras import layers, ops


class CountEncoder(layers.Layer):
    def __init__(self, units, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(units, name="dense")
        self.norm = layers.BatchNormalization(epsilon=1e-5, name="norm")

    def call(self, counts):
        centred = (counts - 100.0) * 0.01
        hidden = self.norm(self.dense(centred), training=False)
        return keras.activations.selu(hidden)


class HistoryAttention(layers.Layer):
    def __init__(self, units, **kwargs):
        super().__init__(**kwargs)
        self.units = units
        self.project = layers.Dense(units, use_bias=False, name="project")

    def call(self, candidate, watched, is_real):
        query = ops.expand_dims(self.project(candidate), 1)
        scores = ops.sum(query * watched, axis=-1) * self.units**-0.5
        scores -= 1e9 * (1.0 - ops.cast(is_real, scores.dtype))
        weights = ops.softmax(scores)
        return ops.sum(ops.expand_dims(weights, -1) * watched, axis=1)


class Task(layers.Layer):
    def __init__(self, num_experts, **kwargs):
        super().__init__(**kwargs)
        self.gate = layers.Dense(num_experts, name="gate")
        self.tower = layers.Dense(1, name="tower")

    def call(self, features, opinions):
        shares = ops.softmax(self.gate(features), axis=-1)
        mixed = sum(shares[:, i : i + 1] * opinion for i, opinion in enumerate(opinions))
        return ops.squeeze(self.tower(mixed), -1)


class Ranker(keras.Model):
    def __init__(self, embedding_dim=8, expert_units=12, num_experts=3):
        super().__init__(name="ranker")
        self.user_table = layers.Embedding(11, embedding_dim, name="user_table")
        self.item_table = layers.Embedding(23, embedding_dim, name="item_table")
        self.encoder = CountEncoder(embedding_dim, name="encoder")
        self.attention = HistoryAttention(embedding_dim, name="attention")
        self.experts = [layers.Dense(expert_units, name=f"expert_{i}") for i in range(num_experts)]
        self.activation = layers.LeakyReLU(0.1, name="activation")
        self.click = Task(num_experts, name="click")
        self.watch = Task(num_experts, name="watch")

    def call(self, user_id, item_id, recent_ids, counts):
        context = self.encoder(counts)
        user, item = self.user_table(user_id), self.item_table(item_id)
        interest = self.attention(item, self.item_table(recent_ids), ops.not_equal(recent_ids, 0))

        fields = [user, item, interest, context]
        couples = itertools.combinations(fields, 2)
        dots = [ops.sum(a * b, axis=-1, keepdims=True) for a, b in couples]
        features = ops.concatenate(fields + dots, axis=-1)
        opinions = [self.activation(expert(features)) for expert in self.experts]

        minutes = ops.softplus(self.watch(features, opinions))
        p_click = ops.sigmoid(self.click(features, opinions))
        outputs = {"query": ops.normalize(interest), "click": p_click}
        outputs["watch"] = minutes * ops.stop_gradient(p_click)
        return outputs


def build():
    keras.utils.set_random_seed(0)
    model = Ranker()
    model(*inputs())
    return model
