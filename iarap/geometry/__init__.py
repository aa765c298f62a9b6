"""Geometric algorithms as functions of arrays and tensors, without Lightning or file access."""
