"""Sides in processes of their own."""
