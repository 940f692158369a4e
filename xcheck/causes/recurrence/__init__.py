"""LSTM and GRU layers, fused or written out."""
