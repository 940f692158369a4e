"""Weights, alignment and verdicts, on tapes alone."""
