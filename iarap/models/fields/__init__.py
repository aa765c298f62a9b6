"""Signed distance fields, backed by a network, a grid, a mesh, a point cloud or a function."""
