"""From JAX 0.4 and Flax 0.10. The same seed gives other weights, but no formula has changed."""

import pytest

MODEL = """
    import jax
    import jax.numpy as jnp
    import numpy as np
    import optax
    from flax import linen, nnx
    from flax.training.train_state import TrainState

    IS_OLD = jax.__version_info__ < (0, 5)

    def inputs():
        return np.random.default_rng(0).standard_normal((2, 4, 4, 3))

    class Net(nnx.Module):
        def __init__(self, approximate=True):
            rngs, self.approximate = nnx.Rngs(0), approximate
            self.conv = nnx.Conv(3, 4, (2, 2), strides=2, rngs=rngs)
            self.norm = nnx.LayerNorm(4, rngs=rngs)
            self.head = nnx.Linear(4, 2, rngs=rngs)

        def __call__(self, x):
            h = self.norm(nnx.relu(self.conv(x)))[:, np.array([1, 0])]
            return self.head(nnx.gelu(h, approximate=self.approximate))

    def with_nnx():
        return Net()

    def changed():
        return Net(approximate=IS_OLD)

    class Recurrent(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.RNN(linen.GRUCell(3))(x[:, 0, :2])

    def with_linen():
        return Recurrent(), Recurrent().init(jax.random.key(0), inputs())

    def nnx_step(model):
        optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer, x):
            loss, gradients = nnx.value_and_grad(lambda model: jnp.mean((model(x) - 1) ** 2))(model)
            optimizer.update(*([gradients] if IS_OLD else [model, gradients]))
            return loss

        return lambda x: step(model, optimizer, x)

    def linen_step(model):
        module, variables = model

        @jax.jit
        def step(state, x):
            error = lambda params: jnp.mean((module.apply({"params": params}, x) - 1) ** 2)
            loss, gradients = jax.value_and_grad(error)(state.params)
            return state.apply_gradients(grads=gradients), loss

        return TrainState.create(apply_fn=None, params=variables["params"], tx=optax.sgd(0.1, 0.9)), step
"""


@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_a_baseline_holds_though_the_seed_gives_other_weights(upgrade, write, api):
    write("model.py", MODEL)
    stored, live = upgrade("jax", f"model: model.py:with_{api}")
    assert (stored.verdict, live.verdict) == ("equivalent", "equivalent"), (stored, live)
    assert "jax was 0.4.38" in str(stored)
    assert "the stored values stand in for new random draws" in str(stored)


@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_training_did_not_change(upgrade, write, api):
    write("model.py", MODEL)
    side = f"model: model.py:with_{api}, step: model.py:{api}_step"
    for report in upgrade("jax", side, "inputs: model.py:inputs\nsteps: 3"):
        assert report.verdict == "equivalent", report


def test_a_changed_formula_is_found_among_the_other_weights(upgrade, write):
    write("model.py", MODEL)
    for report in upgrade("jax", "model: model.py:changed"):
        assert [(f.cause, f.confirmed) for f in report.findings] == [("gelu-approximation", True)], report
