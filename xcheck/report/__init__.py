"""One frozen report, and its renderings."""
