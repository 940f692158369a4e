import numpy as np
import pytest

from xcheck.ops.base import Value

IDS = "embedding: {vocabulary: 10, features: 2}"


def case(x, layer="relu"):
    return f"inputs:\n  x: {x}\nmodel:\n  - {layer}\n"


def masked(mask, batch=3):
    layer = "attention: {heads: 1, input: [x, m]}"
    return f"inputs: {{x: {{shape: [{batch}, 4, 2]}}, m: {mask}}}\nmodel: [{layer}]"


def test_normal_values(load):
    x = load(case("{shape: [100, 100], mean: 3, std: 1e-1}")).spec.inputs["x"]
    assert (x.dtype, x.shape) == (np.float32, (100, 100))
    assert (x.mean(), x.std()) == pytest.approx((3, 0.1), abs=0.01)


def test_draws_depend_on_the_seed_and_the_input_alone(load):
    alone = load(case("{shape: [1, 3]}")).spec.inputs["x"]
    assert alone[0].tolist() == pytest.approx([-0.614427, 0.98796, 1.513842], abs=1e-6)
    beside = load(
        "inputs: {w: {shape: [1, 3]}, x: {shape: [1, 3]}}\nmodel: [add: {input: [w, x]}]"
    ).spec.inputs
    assert beside["x"].tolist() == alone.tolist() != beside["w"].tolist()
    assert load(case("{shape: [1, 3]}") + "seed: 1").spec.inputs["x"].tolist() != alone.tolist()


def test_integers_include_both_ends(load):
    spec = load(case("{shape: [10, 10], integers: [7, 9]}", IDS)).spec
    assert np.unique(spec.inputs["x"]).tolist() == [7, 8, 9]
    assert spec.plan.values["x"] == Value((10, 10), "int", (7, 9))


def test_masks(load):
    given = load(masked("{shape: [3, 4], lengths: [4, 0, 1]}")).spec.inputs["m"]
    assert (given.dtype, given.tolist()) == (bool, [[1, 1, 1, 1], [0, 0, 0, 0], [1, 0, 0, 0]])
    drawn = load(masked("{shape: [30, 4], lengths: random}", 30)).spec.inputs["m"].sum(1)
    assert (drawn[0], set(drawn[1:])) == (4, {1, 2, 3})
    assert not load(masked("{shape: [1, 4], lengths: random}", 1)).spec.inputs["m"].all()


def test_values(load):
    x = load(case("{values: [[1, -2.5], [1e-3, .inf]]}")).spec.inputs["x"]
    np.testing.assert_array_equal(x, np.array([[1, -2.5], [1e-3, np.inf]], np.float32), strict=True)
    assert load(case("{values: [[1, 4]]}", IDS)).spec.plan.values["x"] == Value((1, 2), "int", (1, 4))
    assert load(case("{values: [[1, 4]], dtype: float}")).spec.inputs["x"].dtype == np.float32


def test_files(load, refusal):
    np.save("x.npy", [[0.5, 2.0]])
    np.savez("x.npz", image=np.array([[0, 255]], np.uint8), label=[1])
    x = load(case("{file: x.npy}")).spec.inputs["x"]
    assert (x.dtype, x.tolist()) == (np.float32, [[0.5, 2]])
    assert load(case("{file: x.npz, key: image, dtype: float}")).spec.inputs["x"].tolist() == [[0, 255]]
    assert "needs `key`" in refusal(case("{file: x.npz}"))
    assert "did you mean `image`?" in refusal(case("{file: x.npz, key: images}"))


@pytest.mark.parametrize(
    ("x", "part"),
    [
        ("[4, 16]", "write `{shape: [4, 16]}`"),
        ("{mean: 1}", "needs `shape`"),
        ("{shape: [4, true]}", "cannot be `true`"),
        ("{shape: [None, 4]}", "a whole number of at least 1"),
        ("{shape: [0, 4]}", "a whole number of at least 1"),
        ("\n    shape: (4, 16)", "square brackets"),
        ("{shape: [4], std: -1}", "at least 0"),
        ("{shape: [4], std: .nan}", "finite"),
        ("{shape: [4], mean: 1e300}", "float32"),
        ("{shape: [4], range: [0, 9]}", "did you mean `integers`?"),
        ("{shape: [4], integers: [9, 0]}", "at least 9"),
        ("{shape: [4], integers: [0, 9], std: 2}", "`std` does not go with `integers`"),
        ("{shape: [2, 4], lengths: [5, 1]}", "from 0 to 4"),
        ("{shape: [2, 4], lengths: [1]}", "each of the 2 rows"),
        ("{values: [[1, 2], [3]]}", "a list of 2"),
        ("{values: [1, true]}", "cannot be `true`"),
        ("{values: [1e300]}", "does not fit in float32"),
        ("{values: [0.5], dtype: int}", "does not fit in int64"),
        ("{file: absent.npy}", "case.yaml:2:13"),
        ("{shape: [100000, 100000, 100000]}", "268,435,456 elements"),
        ("{shape: [1, 1, 1, 1, 1, 1, 1, 1, 1]}", "9 axes"),
    ],
)
def test_bad_inputs(refusal, x, part):
    assert part in refusal(case(x))
