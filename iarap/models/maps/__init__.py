"""Deformation maps, which map 3D points to 3D points."""
