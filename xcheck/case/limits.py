"""The most that a case may hold. Each is checked before the work that it bounds."""

FILE_BYTES = 2**20
NESTING = 64
VALUES = 200_000
"""Scalars, lists and mappings in the file, with every alias written out."""
LAYERS = 10_000
"""With every repeat multiplied out."""
RANK = 8
TENSOR_ELEMENTS = 2**28
TOTAL_ELEMENTS = 2**30
"""Of a spec's inputs, weights and layer outputs together, or of the arrays in one file."""
