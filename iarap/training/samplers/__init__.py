"""Samplers, which generate the batch of each training step without Lightning."""
