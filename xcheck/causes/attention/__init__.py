"""Attention and softmax, fused or written out."""
