import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from onnx_checks import check, model, record
from replay_checks import close, normal, replay
from xcheck.errors import XcheckError
from xcheck.tape.data import Role
from xcheck.tape.protocol import Inputs
from xcheck_onnx import runtime

ONES, ZEROS = np.ones(16, "float32"), np.zeros(16, "float32")


def block():
    return model(
        """(float[N, 16, 6, 6] x) => (float[N, 16, 6, 6] y) {
            c = Conv<pads = [1, 1, 1, 1]>(x, w, b)
            n = BatchNormalization<epsilon = 0.001>(c, scale, bias, mean, variance)
            y = Mul(n, half)
        }""",
        w=normal(16, 16, 3, 3) / 9,
        **{name: normal(16, seed=seed) for seed, name in enumerate(("b", "scale", "bias", "mean"))},
        variance=ONES * 2,
        half=np.float32(0.5),
    )


def test_a_convolution_block():
    proto = block()
    before = proto.SerializeToString()
    side, tape = check(proto, normal(2, 16, 6, 6))
    assert proto.SerializeToString() == before
    # Folding the norm must not write to the arrays that ONNX Runtime is lent.
    np.testing.assert_array_equal(side.weights()["w"].value, normal(16, 16, 3, 3) / 9)
    assert {name: weight.parameter for name, weight in side.weights().items()} == {
        **dict.fromkeys(("w", "b", "scale", "bias"), True),
        **dict.fromkeys(("mean", "variance"), False),
    }
    conv, norm, mul = tape.nodes
    assert conv.roles == (Role(1, "kernel", "oikk"), Role(2, "bias"))
    assert [role.name for role in norm.roles] == ["scale", "bias", "mean", "variance"]
    assert (norm.args["epsilon"], norm.args["momentum"], mul.args["B"]) == (0.001, 0.9, 0.5)
    assert all(node.complete for node in tape.nodes)
    about = side.about()
    assert (about.channels_first, about.input_shapes, about.gradients) == (True, ((None, 16, 6, 6),), False)
    assert replay(side, tape, wrt=(0,), cotangents=(normal(2, 16, 6, 6),)).gradients is None


def test_channels_last():
    graph = "(float[1, 2, 2, 3] x) => (y) { s = Neg(x) y = Transpose<perm = [0, 3, 1, 2]>(s) }"
    assert runtime.side(model(graph)).about().channels_first is False
    assert runtime.side(model("(float[1, 2, 2, 3] x) => (y) { y = Relu(x) }")).about().channels_first is None


def test_files_with_external_data_and_export(tmp_path):
    onnx.save(block(), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    side, x, weights = runtime.side(runtime.load(tmp_path / "m.onnx")), normal(1, 16, 6, 6), {"b": ONES}
    exec(side.export(weights, tmp_path / "it's.onnx").code, scope := {})
    assert isinstance(scope["session"], onnxruntime.InferenceSession)
    close(scope["session"].run(None, {"x": x})[0], side.run(Inputs((x,)), weights)[""])
    (tmp_path / "m.data").unlink()
    with pytest.raises(XcheckError, match=r"m\.data"):
        runtime.load(tmp_path / "m.onnx")


@pytest.mark.parametrize("content", [b"", b"not a model"])
def test_a_broken_file_is_refused(tmp_path, content):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(XcheckError, match="cannot be read as an ONNX model"):
        runtime.load(tmp_path / "m.onnx")


def test_models_with_the_same_names_keep_their_own_weights():
    graph = "(float[2] x) => (y) { y = Mul(x, w) }"
    sides = [runtime.side(model(graph, w=normal(2, seed=seed))) for seed in (0, 1, 0)]
    first, second, third = (side.weights()["w"].value for side in sides)
    assert first is third
    np.testing.assert_array_equal(second, normal(2, seed=1))


def test_what_is_a_weight():
    proto = model(
        """(float[1, 1, 2, 2] x) => (y) {
            r = Resize(x, , scales)
            c = Conv(r, kernel)
            m = Add(c, mask)
            y = Mul(m, gain)
        }""",
        scales=np.float32([1, 1, 2, 2]),
        kernel=normal(1, 1, 1, 1),
        mask=np.float32([0, 0, 0, -1e9]),
        gain=normal(4),
        unused=normal(2),
    )
    weights = runtime.side(proto).weights()
    assert {n: w.parameter for n, w in weights.items()} == {
        "kernel": True,
        "mask": False,
        "gain": True,
        "unused": True,
    }


def test_one_number_is_a_weight_if_a_module_owns_it():
    graph = '(float[2] x) => (y) { y = Sum(x, "head.bias", val_3, "/blocks.0/Constant_output_0") }'
    names = ("head.bias", "val_3", "/blocks.0/Constant_output_0")
    assert list(runtime.side(model(graph, **dict.fromkeys(names, normal(1)))).weights()) == ["head.bias"]


def test_weights_that_an_exporter_merged_are_apart():
    proto = model(
        """(float[2, 16] x) => (y) {
            variance = Identity(scale)
            mean = Identity(bias)
            y = BatchNormalization(x, scale, bias, mean, variance)
        }""",
        scale=ONES,
        bias=ZEROS,
    )
    side, x = runtime.side(proto), normal(2, 16)
    assert [name for name, weight in side.weights().items() if not weight.parameter] == ["variance", "mean"]
    close(side.run(Inputs((x,)), {"variance": ONES * 4})[""], x / 2)


def test_weights_that_an_exporter_merged_or_invented_by_module():
    proto = model(
        """(float[2, 16, 3] x) => (y) {
            n = InstanceNormalization(x, val_1, val_2)
            y = BatchNormalization(n, "bn.weight", "bn.bias", "bn.bias", "bn.weight")
        }""",
        **{"bn.weight": ONES, "bn.bias": ZEROS, "val_1": ONES, "val_2": ZEROS},
    )
    helper.set_metadata_props(proto.graph.node[1], {"pkg.torch.onnx.name_scopes": "['', 'bn', 'getitem']"})
    side, _ = check(proto, normal(2, 16, 3))
    assert list(side.weights()) == ["bn.weight", "bn.bias", "bn.running_var", "bn.running_mean"]


def test_what_the_exporter_notes_as_no_parameter():
    folded, kind = "pkg.onnxscript.optimizer.folded_from", "pkg.torch.export.graph_signature.InputSpec.kind"
    notes = {"rows": {folded: "['pos', 'val_0']"}, "cos": {folded: "['arange']"}, "mean": {kind: "BUFFER"}}
    proto = model("(float[2] x) => (y) { y = Sum(x, rows, cos, mean) }", **dict.fromkeys(notes, normal(2)))
    signature = {"pkg.torch.export.ExportedProgram.graph_signature": "p_pos: PARAMETER target='pos'"}
    helper.set_metadata_props(proto.graph, signature)
    for name, note in notes.items():
        helper.set_metadata_props(proto.graph.value_info.add(name=name), note)
    assert [name for name, weight in runtime.side(proto).weights().items() if weight.parameter] == ["rows"]


def test_paths_and_lines():
    proto = model("(float[2] x) => (y) { a = Neg(x) b = Neg(a) c = Neg(b) y = Neg(c) }")
    scoped, traced, written, _ = proto.graph.node
    scoped.name, written.name = "/layer1/layer1.0/conv/Neg", "act"
    trace = 'File "/app/net.py", line 9, in forward\n  f(x)\n  File "/app/block.py", line 3, in forward\n'
    trace += '  File "/env/site-packages/torch/nn/modules/linear.py", line 1, in forward'
    notes = {"pkg.torch.onnx.name_scopes": "['', 'a', 'a.fc', 'neg']", "pkg.torch.onnx.stack_trace": trace}
    helper.set_metadata_props(traced, notes)
    helper.set_metadata_props(written, {"xcheck.line": "case.yaml:4"})
    _, tape = record(proto, normal(2))
    assert [(node.path, node.lines) for node in tape.nodes] == [
        ("layer1.0.conv", ()),
        ("a.fc", ("/app/block.py:3", "/app/net.py:9")),
        ("act", ("case.yaml:4",)),
        ("y", ()),
    ]
    assert tape.nodes[0].args["name"] == "/layer1/layer1.0/conv/Neg"


@pytest.mark.parametrize("broken", ["Unknown(a)", "Reshape(a, shape)", "Add(a, shape)", "Neg(nothing)"])
def test_a_failure_is_placed(broken, capfd):
    proto = model(f"(float[N] x) => (y) {{ a = Neg(x) y = {broken} }}", shape=np.array([3]))
    helper.set_metadata_props(proto.graph.node[1], {"xcheck.line": "case.yaml:7"})
    side = runtime.side(proto)
    tape = side.record(Inputs((normal(2),)), {})
    assert ([node.op for node in tape.nodes], tape.outputs) == (["Neg"], {})
    assert (tape.failure.lines, tape.failure.path) == (("case.yaml:7",), "y")
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        side.run(Inputs((normal(2),)), {})
    assert capfd.readouterr().err == ""


def test_an_input_of_the_wrong_shape_is_named():
    tape = runtime.side(block()).record(Inputs((normal(1, 6, 6, 16),)), {})
    assert "invalid dimensions for input: x" in tape.failure.message


def test_inputs():
    graph = "(int64[2] ids, float[2] mask) => (rows, y) { rows = Gather(table, ids) y = Mul(rows, mask) }"
    side = runtime.side(model(graph, table=np.float32([5, 6, 7])))
    ids, mask = np.int32([2, 0]), np.array([True, False])
    for inputs, names in (
        (Inputs((ids, mask)), ["0", "1"]),
        (Inputs((mask,), {"ids": ids, "use_cache": False}), ["ids", "0"]),
    ):
        tape = side.record(inputs, {})
        assert list(tape.inputs) == names
        assert {name: tape.values[t].tolist() for name, t in tape.outputs.items()} == {
            "rows": [7, 5],
            "y": [7, 0],
        }
    assert tape.nodes[0].roles == (Role(0, "table"),)
    with pytest.raises(XcheckError, match=r"takes 2 inputs \('ids', 'mask'\), and was given 1"):
        side.run(Inputs((ids,)), {})
    with pytest.raises(XcheckError, match="'ids' is int64, which cannot hold"):
        side.run(Inputs((np.float32([0.5, 1]), mask)), {})
    with pytest.raises(XcheckError, match=r"has shape \(3,\), not \(2,\)"):
        side.run(Inputs((ids, mask)), {"table": normal(2)})


def test_subgraphs_list_what_they_capture():
    proto = model(
        """(float[2] x, bool flag) => (y) {
            y = If(flag) <
                then_branch = a () => (float[2] p) {
                    c = Constant<value = float {3}>() s = Mul(x, w) p = Div(s, c)
                },
                else_branch = b () => (float[2] q) { q = Neg(x) }
            >
        }""",
        w=normal(2),
    )
    _, tape = check(proto, normal(2), np.array(True))
    (node,) = tape.nodes
    assert (node.kind, node.complete) == ("opaque", False)
    assert node.inputs == (tape.inputs["1"], tape.inputs["0"], tape.weights["w"])


def test_sequences_functions_and_unsorted_nodes():
    proto = model(
        """(float[2, 3] x) => (y) {
            y = local.Twice(row)
            rows = SplitToSequence(x)
            row = SequenceAt(rows, one)
        }
        <domain: "local", opset_import: ["" : 23]> Twice (a) => (b) { b = Add(a, a) }""",
        one=np.array(1),
    )
    proto.opset_import.append(helper.make_opsetid("local", 1))
    _, tape = check(proto, normal(2, 3))
    assert [(node.op, len(node.outputs)) for node in tape.nodes] == [
        ("SplitToSequence", 2),
        ("SequenceAt", 1),
        ("Add", 1),
    ]


def test_draws_repeat_and_replay():
    graph = "(float[40] x) => (y) { d = Dropout(x, ratio, on) r = RandomNormalLike(x) y = Add(d, r) }"
    proto = model(graph, ratio=np.float32(0.25), on=np.array(True))
    proto.opset_import[0].version = 21
    side, tape = check(proto, normal(40))
    assert [node.kind for node in tape.nodes] == ["dropout", "random", "add"]
    assert side.about().training


def test_batch_norm_in_training_mode_keeps_its_statistics():
    graph = "(float[4, 16] x) => (y) { y, m, v = BatchNormalization<training_mode = 1>(x, s, b, mean, var) }"
    side, tape = check(model(graph, s=ONES, b=ZEROS, mean=ZEROS, var=ONES), normal(4, 16))
    assert side.about().training
    assert not tape.values[tape.weights["mean"]].any()


@pytest.mark.parametrize(("number", "name"), [(10, "float16"), (16, "bfloat16")])
def test_a_cast_to_16_bits_still_rounds(number, name):
    graph = f"(float[1] x) => (y) {{ h = Cast<to = {number}>(x) i = Identity(h) y = CastLike(i, x) }}"
    side, tape = record(model(graph), x := np.float32([1.0001]))
    assert set(tape.narrow.values()) == {name}
    assert tape.nodes[2].inputs == tape.nodes[1].outputs
    assert replay(side, tape).values[0] == replay(side, tape, wide=True).values[0] == 1
    assert replay(side, tape, wide=True, unrounded=True).values[0] == x
