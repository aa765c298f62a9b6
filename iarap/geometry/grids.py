"""Sampling, interpolation and finite differences on regular grids."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from iarap.geometry.arrays import Array
from iarap.geometry.isosurface import ArrayFunction, RegularGrid, sample_narrow_band


def sample_distance_grid(grid: RegularGrid, function: ArrayFunction) -> Array:
    """Sample a distance-like `function` on a 2D or 3D `grid`, as a float32 array of shape `grid.shape`.

    In 3D, values far from the zero set are interpolated. At spacing h, linear interpolation and marching
    cubes have a mean error of h^2 / 12 times the Laplacian, which shrinks convex parts. That error is
    subtracted from the values.
    """
    is_3d = len(grid.cell_counts) == 3
    values = sample_narrow_band(function, grid) if is_3d else grid.sample_function(function)
    corrected = values.copy()
    for axis in range(values.ndim):
        differences = np.diff(values, axis=axis)
        differences /= 12
        np.moveaxis(corrected, axis, 0)[:-1] -= np.moveaxis(differences, axis, 0)
        np.moveaxis(corrected, axis, 0)[1:] += np.moveaxis(differences, axis, 0)
    return corrected


def interpolate_grid(grid: Tensor, bounds: Tensor, points: Tensor) -> Tensor:
    """Interpolate `grid` (C, *shape), which spans `bounds` (2, D), linearly at `points` (N, D).

    Returns:
        (N, C) values. Points outside `bounds` are clamped to them.
    """
    # `grid_sample` takes coordinates in [-1, 1], with the last grid axis first.
    coordinates = ((points - bounds[0]) * (2 / (bounds[1] - bounds[0])) - 1).flip(1)
    coordinates = coordinates.view(*[1] * points.shape[1], *points.shape)
    values = grid_sample(grid[None], coordinates, padding_mode="border", align_corners=True)
    return values.flatten(2)[0].T


def count_points_on_grid(points: Array, grid: RegularGrid) -> Array:
    """Count the `points` (N, D) that are nearest to each point of `grid`, in an array of `grid.shape`."""
    indices = np.rint((points - grid.origin) / grid.spacing).astype(int)
    flat_indices = np.ravel_multi_index(tuple(indices.T), grid.shape, mode="clip")
    return np.bincount(flat_indices, minlength=np.prod(grid.shape)).reshape(grid.shape)


def build_central_stencil(points: Tensor, step: float, axis_count: int) -> Tensor:
    """Offset `points` (N, K) by plus and minus `step` along each of the first `axis_count` axes.

    Returns:
        (2, `axis_count`, N, K) points, with the positive offsets first.
    """
    offsets = step * torch.eye(axis_count, points.shape[1], dtype=points.dtype, device=points.device)[:, None]
    return torch.stack([points + offsets, points - offsets])
