"""xcheck's adapter for ONNX, run by ONNX Runtime."""

from xcheck.tape.protocol import Adapter

adapter = Adapter(
    name="onnx",
    requires=("onnx", "onnxruntime"),
    signs=("onnx",),
    runtime="xcheck_onnx.runtime",
    writer="xcheck_onnx.writer",
    files=(".onnx",),
    exports=("", ".data"),
    preloads=("onnx",),  # Importing ONNX Runtime starts a thread.
)
