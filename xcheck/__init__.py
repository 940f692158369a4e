"""Cross-framework numerical equivalence checks."""
