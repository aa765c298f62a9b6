"""Rotations and rigid motions, and their interpolation."""
