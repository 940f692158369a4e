"""A model written once, and built as an ordinary native model in each framework."""
