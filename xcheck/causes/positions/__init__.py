"""Rotary positions, and tables of positions."""
