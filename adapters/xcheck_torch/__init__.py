"""xcheck's adapter for PyTorch."""

from xcheck.tape.protocol import Adapter

adapter = Adapter(
    name="torch",
    requires=("torch",),
    signs=("torch", "torchvision", "timm"),
    runtime="xcheck_torch.runtime",
    writer="xcheck_torch.writer",
)
