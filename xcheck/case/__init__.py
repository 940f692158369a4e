"""YAML to a typed case."""
