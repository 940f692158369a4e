"""xcheck's adapter for NumPy functions and xcheck's own formulas."""

from xcheck.tape.protocol import Adapter

adapter = Adapter(
    name="numpy",
    requires=("numpy",),
    signs=(),
    runtime="xcheck_numpy.runtime",
    writer="xcheck_numpy.writer",
    preloads=("xcheck_numpy.runtime", "numpy.random"),
)
