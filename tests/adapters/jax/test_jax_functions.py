"""Recording and replaying plain JAX functions."""

import functools
import inspect
import random
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_checks import check, everything, line_of, normal, replay
from xcheck.errors import XcheckError
from xcheck.tape.data import Role
from xcheck.tape.protocol import Inputs, Replay
from xcheck_jax import runtime

X = normal(4, 3)
W = normal(3, 3, seed=1)


def record(function, *args, **kwargs):
    side = runtime.side(function)
    return side, side.record(Inputs(args, kwargs), {})


@jax.custom_vjp
def doubled_gradient(x):
    return x


doubled_gradient.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))


def scanned(x):
    last, rows = lax.scan(lambda h, row: (jnp.tanh(h @ W + row),) * 2, x[0], x, reverse=True)
    return last * rows


def branched(x):
    return lax.cond(x[0, 0] > 9, jnp.exp, jnp.sin, x) + lax.switch(jnp.int32(7), [jnp.cos, jnp.tanh], x)


def rotated(x):
    turned = lax.complex(x[:2], x[2:]) * jnp.exp(1j * jnp.arange(3.0))
    return turned.real + turned.imag


FUNCTIONS = {
    "jit": jax.jit(lambda x: jax.nn.softmax(x @ W)),
    "scan": scanned,
    "empty scan": lambda x: jnp.sin(lax.scan(lambda h, row: (h + row, h), x[0], x[:0])[0]),
    "cond": branched,
    "fori": lambda x: lax.fori_loop(0, 3, lambda i, h: jnp.sin(h) * i + x, x),
    "vmap and remat": jax.vmap(jax.checkpoint(lambda row: jnp.tanh(row @ W))),
    "custom gradients": lambda x: jnp.sin(doubled_gradient(x)) + jax.nn.softplus(x),
    "stop_gradient": lambda x: x * lax.stop_gradient(jnp.sqrt(jnp.abs(x - x[0]) * 0) + x),
    "grad inside": jax.grad(lambda x: jnp.sum(jnp.sin(x) * jax.nn.relu(x))),
    "scatter and sort": lambda x: jnp.sort(jnp.sin(x).at[np.array([1, 1])].add(x[2:]), axis=0),
    "pool": lambda x: lax.reduce_window(jnp.sin(x), -jnp.inf, lax.max, (2, 2), (1, 1), "SAME"),
    "float32 inside": lambda x: jax.nn.dot_product_attention(*[x[:, None].astype(jnp.float32)] * 3),
    "complex": rotated,
    "random bounds": lambda x: jax.random.uniform(jax.random.key(0), x.shape, minval=x - 1, maxval=9),
    "random": lambda x: jnp.sin(x) * jax.random.bernoulli(jax.random.key(0), 0.7, x.shape),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_replays_match_jax(name):
    function = FUNCTIONS[name]
    check(runtime.side(function), Inputs((X,)), lambda x, weights: function(x))


def test_while_loops_follow_the_recorded_count_in_each_row():
    def grow(row):
        return lax.while_loop(lambda v: v < 8, lambda v: v * 2, row)

    side, tape = record(jax.vmap(grow), np.float32([1, 3, 9]))
    assert tape.values[tape.outputs[""]].tolist() == [8, 12, 9]
    x = tape.inputs["0"]
    result = replay(side, everything(tape, wide=True, wrt=(x,), cotangents=(np.ones(3),)))
    assert result.gradients[0].tolist() == [8, 4, 1]


def test_relu_keeps_its_gradient_at_zero():
    side, tape = record(jax.nn.relu, np.float32([-1, 0, 1]))
    assert [(node.op, node.complete) for node in tape.nodes] == [("relu", False)]
    result = replay(side, everything(tape, wrt=(tape.inputs["0"],), cotangents=(np.ones(3),)))
    assert result.gradients[0].tolist() == [0, 0, 1]


def test_a_custom_gradient_shows_the_roles_inside_it():
    @jax.custom_vjp
    def dense(x, w, b):
        return x @ w.T + b

    dense.defvjp(lambda x, w, b: (dense(x, w, b), (x, w)), lambda r, g: (g @ r[1], g.T @ r[0], g.sum(0)))
    [node] = record(dense, X, W, W[0])[1].nodes
    assert node.kind == "matmul"
    assert node.roles == (Role(0, "kernel", "oi"), Role(1, "kernel", "oi"), Role(2, "bias"))


def test_wide_gradients_have_float64_constants():
    side, tape = record(lax.erf, X)
    result = replay(side, everything(tape, wide=True, wrt=(tape.inputs["0"],), cotangents=(np.ones_like(X),)))
    np.testing.assert_allclose(
        result.gradients[0], 2 / np.pi**0.5 * np.exp(-(X.astype(float) ** 2)), rtol=1e-14
    )


def test_16_bit_casts_round_unless_unrounded():
    side, tape = record(lambda x: x.astype(jnp.bfloat16).astype(jnp.float32) + x, X)
    rounded = X.astype(jnp.bfloat16).astype(float)
    assert tape.narrow == {tape.nodes[0].outputs[0]: "bfloat16"}
    assert tape.values[tape.nodes[0].outputs[0]].dtype == np.float32
    assert np.array_equal(replay(side, everything(tape, wide=True)).values[0], rounded + X)
    assert np.array_equal(replay(side, everything(tape, wide=True, unrounded=True)).values[0], 2 * X)


def test_a_callback_is_opaque_and_inexact_and_has_no_gradient():
    side, tape = record(lambda x: jax.pure_callback(np.negative, x, x), X)
    assert [node.kind for node in tape.nodes] == ["opaque"]
    result = replay(side, everything(tape, wide=True, wrt=(tape.inputs["0"],), cotangents=(X,)))
    assert np.array_equal(result.values[0], -X)
    assert (result.values[0].dtype, result.exact, result.gradients) == (np.float64, False, None)


def test_python_may_branch_on_values_and_read_them():
    def function(x):
        if x[0, 0] > 100:
            return x
        return x * np.abs(np.asarray(x)).max()  # reads

    side, tape = record(function, X)
    assert [(tensor, line) for _, tensor, line in tape.escapes] == [
        (tape.inputs["0"], line_of(function, "reads"))
    ]
    assert np.array_equal(tape.values[tape.outputs[""]], X * np.abs(X).max())
    assert np.array_equal(side.run(Inputs((X,)), {})[""], X * np.abs(X).max())


def test_what_cannot_be_traced_is_one_opaque_node():
    def function(x):
        x.devices()
        return x + x

    side, tape = record(function, X)
    assert [node.kind for node in tape.nodes] == ["opaque"]
    assert tape.failure is None
    assert "cannot be traced" in tape.unseen[0]
    result = replay(side, Replay((0,), {tape.inputs["0"]: -X}, (tape.outputs[""],), wide=True))
    assert np.array_equal(result.values[0], -2 * X)
    assert not result.exact


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_failure_keeps_the_nodes_before_it(wrap):
    def function(x):
        y = -x
        return y @ x  # raises

    side, tape = record(wrap(function), X)
    assert ([node.kind for node in tape.nodes], tape.outputs) == (["neg"], {})
    assert tape.failure.lines == (line_of(function, "raises"),)
    assert tape.failure.message.endswith("got (3,) and (4,).")
    with pytest.raises(TypeError, match="dot_general"):
        side.run(Inputs((X,)), {})


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, jax.vmap, lambda f: functools.partial(lax.map, f)])
def test_shared_traces_have_the_lines_of_each_caller(wrap):
    def inner(x):
        return jnp.negative(x)  # inner

    wrapped = wrap(inner)

    def outer(x):
        x = wrapped(x)  # first
        return wrapped(x)  # second

    lines = [node.lines for node in record(outer, X)[1].nodes if node.kind == "neg"]
    assert lines[0] == (line_of(inner, "inner"), line_of(outer, "first"))
    assert lines[-1] == (line_of(inner, "inner"), line_of(outer, "second"))


def test_keyword_and_integer_inputs_and_nested_outputs():
    def function(batch, *, mask, scale):
        rows = jnp.take(batch["table"], batch["ids"], axis=0)
        return {"z": jnp.where(mask, rows * scale, 0), "a": (None, 3, "text")}

    inputs = Inputs(
        ({"table": X, "ids": np.array([2, 0])},), {"mask": np.array([True, False, True]), "scale": 2}
    )
    side = runtime.side(function)
    tape = side.record(inputs, {})
    assert list(tape.inputs) == ["0.table", "0.ids", "mask"]
    assert list(tape.outputs) == list(side.run(inputs, {})) == ["z", "a.1"]
    assert np.array_equal(tape.values[tape.outputs["z"]], X[[2, 0]] * [2, 0, 2])
    assert tape.unseen == ("output `a.2` is a str",)
    [gather] = [node for node in tape.nodes if node.op == "gather"]
    assert (gather.kind, gather.roles) == ("move", (Role(0, "table"),))


def test_integers_that_jax_would_wrap_are_refused():
    with pytest.raises(XcheckError, match="do not fit"):
        record(jnp.negative, np.array([2**40]))


def test_a_cache_filled_while_recording_still_works():
    table = functools.cache(lambda: jnp.arange(3.0))

    def function(x):
        return x + table()

    tapes = [record(function, X)[1] for _ in range(2)]
    for result in (function(jnp.asarray(X)), jax.jit(function)(X), *(t.values[t.outputs[""]] for t in tapes)):
        assert np.array_equal(result, X + np.float32([0, 1, 2]))


def test_global_state_is_left_alone_in_any_thread():
    def function(x):
        return x * np.random.rand() * random.random()

    with ThreadPoolExecutor(1) as pool:
        side, tape = pool.submit(record, function, X).result()
    assert replay(side, everything(tape, wide=True)).values[0].dtype == np.float64
    assert not jax.config.jax_enable_x64
    assert np.array_equal(side.run(Inputs((X,)), {})[""], tape.values[tape.outputs[""]])


def test_the_tracing_methods_that_the_recorder_overrides_are_still_there():
    for name in ("stage_value", "process_primitive", "process_call", "process_custom_jvp_call"):
        assert inspect.isfunction(getattr(jax.core.Trace, name))
    for name in ("to_concrete_value", "full_lower"):
        assert inspect.isfunction(getattr(jax.core.Tracer, name))
