"""xcheck's adapter for JAX and Flax."""

from xcheck.tape.protocol import Adapter

adapter = Adapter(
    name="jax",
    requires=("jax",),
    builds_with=("flax",),
    signs=("jax", "flax", "optax"),
    runtime="xcheck_jax.runtime",
    writer="xcheck_jax.writer",
    preloads=("xcheck_jax.runtime:preload",),
)
