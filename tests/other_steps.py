"""The model of `steps.mlp` with a dropout, in Flax and in Keras."""

import jax.numpy as jnp
import keras
import optax
from flax import nnx


class Flax(nnx.Module):
    def __init__(self, rate):
        rngs = nnx.Rngs(0)
        self.first, self.last = nnx.Linear(6, 12, rngs=rngs), nnx.Linear(12, 3, rngs=rngs)
        self.drop = nnx.Dropout(rate, deterministic=True, rngs=rngs)

    def __call__(self, x, training=False, rngs=None):
        return self.last(jnp.tanh(self.drop(self.first(x), deterministic=not training, rngs=rngs)))


def flax_sgd(model):
    return nnx.Optimizer(model, optax.sgd(0.05, momentum=0.9), wrt=nnx.Param)


def flax_stepping(optimizer_of=flax_sgd, weight_of=lambda count: 1, rngs_of=lambda count: None):
    """`weight_of` and `rngs_of` read a Python counter, which `jit` freezes."""

    def make_step(model):
        optimizer, count = optimizer_of(model), [0]

        @nnx.jit
        def compiled(model, optimizer, x, y):
            def loss_of(model):
                logits = model(x, True, rngs_of(count[0]))
                return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean() * weight_of(count[0])

            loss, gradients = nnx.value_and_grad(loss_of)(model)
            optimizer.update(model, gradients)
            return loss

        def step(x, y):
            loss = compiled(model, optimizer, x, y)
            count[0] += 1
            return loss

        return step

    return make_step


def in_keras(rate, optimizer=None):
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((6,)),
            layers.Dense(12),
            layers.Dropout(rate),
            layers.Activation("tanh"),
            layers.Dense(3),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer or keras.optimizers.SGD(0.05, momentum=0.9), loss)
    return model
