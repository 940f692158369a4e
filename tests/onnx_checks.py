"""What must hold for the tape of any ONNX model."""

import numpy as np
from onnx import numpy_helper, parser

from replay_checks import check_replays
from xcheck.tape.protocol import Inputs
from xcheck_onnx import runtime


def model(graph, **tensors):
    proto = parser.parse_model(f'<ir_version: 11, opset_import: ["" : 23]> graph_ {graph}')
    proto.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), n) for n, v in tensors.items())
    return proto


def record(proto, *args):
    side = runtime.side(proto)
    tape = side.record(Inputs(args), {})
    assert tape.failure is None, tape.failure
    return side, tape


def check(proto, *args):
    side, tape = record(proto, *args)
    check_replays(side, tape, Inputs(args))
    return side, tape
