"""Deformation solvers that run without a Lightning Trainer."""
