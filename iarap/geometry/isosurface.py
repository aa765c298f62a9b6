"""Zero set extraction by marching cubes, on a regular grid that is evaluated only near the surface."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from iarap.geometry.arrays import Array
from iarap.geometry.mesh.core import Mesh

MIN_COARSE_CELL_COUNT = 24  # the coarsest grid has at least this many cells along its longest axis
NARROW_BAND_WIDTH = 1.5  # in cells; a point whose interpolated distance is smaller is evaluated
NEIGHBOR_OFFSETS = np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)])  # (6, 3) index offsets

ArrayFunction = Callable[[Array], Array]  # points (N, 3) -> values (N,)


class RegularGrid(NamedTuple):
    """The points `origin + spacing * index` in D = 2 or 3 dimensions."""

    origin: Array  # (D,)
    spacing: float
    cell_counts: Array  # (D,) along each axis
    refinement_count: int  # `cell_counts` are multiples of 2 to this power

    @classmethod
    def from_cell_counts(cls, origin: Array, spacing: float, min_cell_counts: Array) -> Self:
        """Build a grid with at least `min_cell_counts` (D,) cells, rounded up to permit coarsening."""
        refinement_count = max(0, int(np.log2(min_cell_counts.max() / MIN_COARSE_CELL_COUNT)))
        factor = 2**refinement_count
        cell_counts = np.ceil(min_cell_counts / factor).astype(int) * factor
        return cls(origin, spacing, cell_counts, refinement_count)

    @classmethod
    def from_bounds(cls, bounds: Array, spacing: float) -> Self:
        """Build a grid with the given `spacing` that covers `bounds` (2, D)."""
        return cls.from_cell_counts(bounds[0], spacing, (bounds[1] - bounds[0]) / spacing)

    @property
    def bounds(self) -> Array:
        return np.stack([self.origin, self.origin + self.spacing * self.cell_counts])

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of points along each axis."""
        return tuple((self.cell_counts + 1).tolist())

    def compute_points(self) -> Array:
        """Return all grid points (N, D), in row-major order."""
        return self.origin + self.spacing * np.indices(self.shape).reshape(len(self.cell_counts), -1).T

    def sample_function(self, function: ArrayFunction) -> Array:
        """Evaluate `function` at every grid point, as a float32 array of the grid's shape."""
        return function(self.compute_points()).astype(np.float32).reshape(self.shape)

    def build_coarsest_grid(self) -> RegularGrid:
        """Return the grid that becomes this one when its cells are halved `refinement_count` times."""
        spacing = self.spacing * 2**self.refinement_count
        return RegularGrid(self.origin, spacing, self.cell_counts >> self.refinement_count, 0)


def _upsample_grid(values: Array) -> Array:
    """Double the cell count of `values` (X, Y, Z) along each axis, by linear interpolation."""
    for axis in (2, 1, 0):
        shape = list(values.shape)
        shape[axis] = 2 * shape[axis] - 1
        upsampled = np.empty(shape, np.float32)
        source = np.moveaxis(values, axis, 0)
        target = np.moveaxis(upsampled, axis, 0)
        target[::2] = source
        np.add(source[:-1], source[1:], out=target[1::2])
        target[1::2] *= 0.5
        values = upsampled
    return values


def _mask_sign_changes(values: Array) -> Array:
    """Return a mask of the grid points of `values` (X, Y, Z) that have a neighbor of the opposite sign."""
    is_negative = values < 0
    mask = np.zeros(values.shape, bool)
    for axis in range(3):
        negative_view = np.moveaxis(is_negative, axis, 0)
        mask_view = np.moveaxis(mask, axis, 0)
        has_sign_change = negative_view[1:] != negative_view[:-1]
        mask_view[1:] |= has_sign_change
        mask_view[:-1] |= has_sign_change
    return mask


def _estimate_change_per_cell(values: Array) -> float:
    """Return the 0.9 quantile of the gradient norm of `values` (X, Y, Z) near the zero set, per cell."""
    gradient_norms = np.linalg.norm(np.gradient(values), axis=0)
    is_near_zero = _mask_sign_changes(values)
    return float(np.quantile(gradient_norms[is_near_zero] if is_near_zero.any() else gradient_norms, 0.9))


def sample_narrow_band(function: ArrayFunction, grid: RegularGrid) -> Array:
    """Sample `function` on a 3D `grid` from coarse to fine, evaluating it only near its zero set.

    Returns:
        Float32 values of shape `grid.shape`. They are exact near the zero set, and have the correct sign at
        all other grid points.
    """
    coarsest = grid.build_coarsest_grid()
    spacing = coarsest.spacing
    values = coarsest.sample_function(function)
    is_exact = np.ones(values.shape, bool)
    gradient_norm = _estimate_change_per_cell(values) / spacing

    def evaluate_points(flat_indices: Array) -> Array:
        """Evaluate the current level at `flat_indices` (N,), and return their grid indices (N, 3)."""
        indices = np.stack(np.unravel_index(flat_indices, values.shape), 1)
        if len(flat_indices):
            values.ravel()[flat_indices] = function(grid.origin + spacing * indices)
            is_exact.ravel()[flat_indices] = True
        return indices

    for _ in range(grid.refinement_count):
        spacing = spacing / 2
        values = _upsample_grid(values)
        was_exact = is_exact
        is_exact = np.zeros(values.shape, bool)
        is_exact[::2, ::2, ::2] = was_exact
        threshold = NARROW_BAND_WIDTH * gradient_norm * spacing
        evaluate_points(np.flatnonzero((values < threshold) & (values > -threshold) & ~is_exact))
        # Flood-fill along sign changes, wherever the zero set leaves the band.
        pending = np.flatnonzero(_mask_sign_changes(values) & ~is_exact)
        while len(pending):
            indices = evaluate_points(pending)
            neighbors = np.ravel_multi_index(
                (indices[:, None] + NEIGHBOR_OFFSETS).T, values.shape, mode="clip"
            )
            has_opposite_sign = (values.ravel()[neighbors] < 0) != (values.ravel()[pending] < 0)
            pending = np.unique(neighbors[has_opposite_sign & ~is_exact.ravel()[neighbors]])
    return values


def run_marching_cubes(values: Array, origin: Array, spacing: float) -> Mesh:
    """Triangulate the zero set of `values` (X, Y, Z), sampled at `origin + spacing * index`.

    Exact zeros in `values` are replaced in place by a small positive number.

    Returns:
        A mesh whose normals point to the positive side. It is empty if the sign never changes.
    """
    from skimage.measure import marching_cubes

    mask = _mask_sign_changes(values)
    if not mask.any():
        return Mesh(np.empty((0, 3)), np.empty((0, 3), np.int64))
    for axis in range(3):  # scikit-image visits a cell only if its last corner is in the mask
        mask_view = np.moveaxis(mask, axis, 0)
        mask_view[1:] |= mask_view[:-1].copy()
    values[values == 0] = np.finfo(np.float32).tiny
    vertices, faces, _, _ = marching_cubes(values, 0.0, mask=mask)
    return Mesh(origin + spacing * vertices.astype(np.float64), faces.astype(np.int64))


def extract_zero_set(function: ArrayFunction, bounds: Array, resolution: int) -> Mesh:
    """Triangulate the zero set of `function` in `bounds` (2, 3), at `resolution` samples per longest axis."""
    extents = bounds[1] - bounds[0]
    spacing = float(extents.max()) / (resolution - 1)
    cell_counts = np.maximum(1, np.ceil(extents / spacing - 1e-6).astype(int))
    values = sample_narrow_band(function, RegularGrid.from_cell_counts(bounds[0], spacing, cell_counts))
    x_count, y_count, z_count = cell_counts + 1
    return run_marching_cubes(values[:x_count, :y_count, :z_count], bounds[0], spacing)
