"""Recorded runs, and the protocols that adapters implement."""
