"""A field that interpolates a dense grid of distances or occupancies."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from iarap.errors import InputError
from iarap.geometry.arrays import Array
from iarap.geometry.bounds import pad_bounds
from iarap.geometry.grids import interpolate_grid
from iarap.models.fields.base import Field, compute_clamp_distances, validate_bounds
from iarap.models.serialization import promote_integer_points
from iarap.settings import Injected, LengthRange, Range

MAX_GRID_VALUES = 512**3


def check_grid_shape(shape: Sequence[int]) -> None:
    """Raise InputError unless `shape` is that of a 3D grid of at most `MAX_GRID_VALUES` values."""
    if len(shape) != 3 or min(shape) < 2:
        raise InputError(f"The grid has shape {tuple(shape)}, expected three axes of two or more samples.")
    if np.prod(shape, dtype=float) > MAX_GRID_VALUES:
        raise InputError(
            f"The grid has shape {tuple(shape)}, which exceeds the limit of 512³ values. Downsample it."
        )


def _validate_grid(values: ArrayLike) -> Array:
    """Return `values` as a contiguous float32 array (X, Y, Z), or raise InputError."""
    array = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
    if array.ndim > 3:
        array = array.squeeze()
    check_grid_shape(array.shape)
    if array.dtype.kind in "biuf":
        grid = array.astype(np.float32, order="C")
        if np.isfinite(grid).all():
            return grid
    raise InputError("The grid has values that are not finite numbers. Replace them.")


def _validate_level(level: float | None, grid: Array) -> float:
    """Return `level` or its default. Raise InputError unless min(`grid`) < `level` < max(`grid`)."""
    min_value = float(grid.min())
    max_value = float(grid.max())
    if level is None:
        is_occupancy = min_value >= 0 and max_value <= 1
        level = 0.5 if is_occupancy else 0.0
    with suppress(TypeError, ValueError):
        level = float(level)
    if not (isinstance(level, float) and min_value < level < max_value):
        raise InputError(
            f"The grid has no surface at level {level!r}: its values range from {min_value:g} to "
            f"{max_value:g}. Set a level within that range."
        )
    return level


def _compute_max_crossing_slope(values: Array, spacing: Array) -> float:
    """Return the largest absolute difference quotient over the grid edges on which `values` changes sign.

    `values` is (X, Y, Z), and `spacing` (3,) has the length of an edge along each axis.
    """
    max_slope = 0.0
    for axis, edge_length in enumerate(spacing):
        slices = np.moveaxis(values, axis, 0)
        changes_sign = (slices[1:] < 0) != (slices[:-1] < 0)
        max_difference = np.abs(slices[1:][changes_sign] - slices[:-1][changes_sign]).max(initial=0)
        max_slope = max(max_slope, float(max_difference / edge_length))
    return max_slope


class GridField(Field, kind="grid_field"):
    """The field `sign * (values - level)`, with trilinear interpolation. Create one with `GridField.of`.

    Args:
        samples: The shape (X, Y, Z) of the buffer `values`.
        box: The positions (2, 3) of the first and the last sample.
        level: The grid's value on the surface.
        sign: 1 if the grid's values are below `level` inside the shape, and -1 if they are above it.
        slope: The field's increase per unit of distance outside `box`.

    Example:
        chair = iarap.GridField.of(probabilities, bounds=[[0, 0, 0], [2, 2, 2]], level=0.3)
    """

    values: Tensor

    def __init__(
        self,
        samples: Annotated[Sequence[int], Range(2, MAX_GRID_VALUES), LengthRange(3, 3)],
        box: Injected[Sequence[Sequence[float]]],
        level: float,
        sign: Literal[1, -1],
        slope: float,
    ) -> None:
        super().__init__()
        check_grid_shape(samples)
        self.box = np.array(box)
        self.level = level
        self.sign = sign
        self.slope = slope
        self.spacing = np.ptp(self.box, axis=0) / (np.array(samples) - 1)
        self.register_buffer("values", torch.zeros(*samples))

    @classmethod
    def of(cls, values: ArrayLike, bounds: ArrayLike | None = None, level: float | None = None) -> Self:
        """Create a field from the grid `values`, signed so that most boundary samples are outside.

        Args:
            values: An array (X, Y, Z).
            bounds: The positions (2, 3) of its first and its last sample. By default the cells are cubes, and
                the grid is centered and spans [-1, 1] on its longest axis.
            level: The value on the surface. By default 0.5 for values from 0 to 1, and otherwise 0.
        """
        grid = _validate_grid(values)
        cell_counts = np.array(grid.shape) - 1
        if bounds is None:
            bounds = np.outer([-1, 1], cell_counts / cell_counts.max())
        box = validate_bounds(bounds)
        level = _validate_level(level, grid)
        boundary_values = np.concatenate([grid.take([0, -1], axis).ravel() for axis in range(3)])
        sign: Literal[1, -1] = -1 if np.mean(boundary_values < level) > 0.5 else 1
        spacing = np.ptp(box, axis=0) / cell_counts
        slope = _compute_max_crossing_slope(grid - np.float32(level), spacing)
        field = cls(list(grid.shape), box.tolist(), level, sign, slope)
        field.values = torch.from_numpy(grid)
        return field

    def bounds(self, level: float = 0.0) -> Array:
        # Where the shape touches the grid's boundary, its surface closes within one more cell.
        return pad_bounds(self.box, self.spacing)

    def forward(self, points: Tensor) -> Tensor:
        points = promote_integer_points(points)
        box = torch.from_numpy(self.box).to(points)
        origin = box[0]
        clamped_points = points.clamp(origin, box[1])
        local_points = (clamped_points - origin).float()
        grid_values = interpolate_grid(self.values[None], (box - origin).float(), local_points)[:, 0]
        values = self.sign * (grid_values.to(points) - self.level)
        return values + self.slope * compute_clamp_distances(points, clamped_points)

    def convert_values_to_grid(self, values: Array) -> Array:
        """Convert `values` of this field, or of a deformation of it, to the grid's sign, level and range."""
        grid_values = self.sign * values + np.float32(self.level)
        is_occupancy = self.values.min() >= 0 and self.values.max() <= 1
        return grid_values.clip(0, 1) if is_occupancy else grid_values
