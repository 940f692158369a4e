"""xcheck's adapter for PyTorch."""

from xcheck.tape.protocol import Adapter

adapter = Adapter(
    name="torch",
    requires=("torch",),
    signs=("torch", "torchvision", "timm"),
    runtime="xcheck_torch.runtime",
    writer="xcheck_torch.writer",
    preloads=("xcheck_torch.runtime",),
    slow_imports=("torch._dynamo", "transformers.modeling_utils"),
    reseed="xcheck_torch.runtime:reseed",
)
