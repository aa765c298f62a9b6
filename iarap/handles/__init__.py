"""Handles and hints: their file format, their selections, and the constraints that they define on a shape."""
