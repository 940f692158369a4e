"""A side that does not run to the end."""

from xcheck.causes.registry import described

RAISES = described(
    "raises",
    """The port raises an exception on inputs that the reference takes.

    Everything before that line is still compared. If an earlier finding changed a shape, fix that one
    first: the op that refuses a shape is seldom the op that made it.
    """,
)
