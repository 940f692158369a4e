"""The files that xcheck writes on request, and what they may replace."""
