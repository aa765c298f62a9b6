"""Outliers, normals and surface reconstruction of point clouds."""
