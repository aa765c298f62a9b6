"""Detail transfer: advecting each endpoint's fitting error g - f along the flow (supplement, section 9).

All lengths are in normalized coordinates.
"""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from iarap.geometry.arrays import Array
from iarap.geometry.grids import interpolate_grid
from iarap.geometry.isosurface import RegularGrid
from iarap.morphing.endpoints import MorphEndpoints
from iarap.morphing.equations import (
    append_time_coordinate,
    compute_bounded_union,
    compute_gaussian_weights,
    integrate_midpoint_step,
)
from iarap.morphing.motions import FieldSnapshot, FlowMotion

MAX_THIN_PART_DEPTH = 0.013  # maximum distance below the surface of any point of a thin part
# Minimum distance of a thin part from any deeper point. It excludes the edges and corners of thick parts.
MIN_THIN_PART_CLEARANCE = 0.028
THIN_PART_DILATION = 0.015  # distance around a thin part within which its weight is 1
MAX_THIN_PART_VOLUME_FRACTION = 0.05  # of the solid's volume
MAX_THIN_PART_OFFSET = 0.015  # maximum protrusion of a thin part from the blended shape, near its endpoint

VELOCITY_GRID_SPACING = 0.05  # the velocity is smooth, so a coarse grid represents it
TIME_INTERVAL_COUNT = 12  # the velocity is treated as stationary within each interval
# A trajectory along which f changes by more than about this has left its part, and transfers no detail.
DETAIL_FALLOFF_WIDTH = 0.02


def compute_thin_part_weights(distances: Array, spacing: float) -> Array | None:
    """Compute a soft mask of the thin parts of the solid where `distances` < 0.

    Connected components that exceed `MAX_THIN_PART_VOLUME_FRACTION` of its volume are excluded.

    Args:
        distances: A 2D or 3D grid of signed distances.
        spacing: The cell size of that grid.

    Returns:
        Weights with the shape of `distances` that are 1 on and near thin parts and 0 elsewhere, or None if
        the solid has no thin part.
    """
    from scipy import ndimage

    def dilate_mask(mask: Array, radius: float) -> Array:
        return ndimage.maximum_filter(mask, 2 * math.ceil(radius / spacing) + 1)

    is_inside = distances < 0
    is_thin = is_inside & ~dilate_mask(distances < -MAX_THIN_PART_DEPTH, MIN_THIN_PART_CLEARANCE)
    if not is_thin.any():
        return None
    full_connectivity = np.ones([3] * is_thin.ndim)
    component_labels = ndimage.label(is_thin, full_connectivity)[0][is_thin]
    component_sizes = np.bincount(component_labels)[component_labels]
    is_thin[is_thin.copy()] = component_sizes <= MAX_THIN_PART_VOLUME_FRACTION * is_inside.sum()
    if not is_thin.any():
        return None
    return ndimage.uniform_filter(dilate_mask(is_thin, THIN_PART_DILATION), 3, np.float32)


class DetailTransfer:
    """Adds the detail of both endpoints to the field f of a trained motion.

    The detailed field is

        F(x, t) = f(x, t) + (1 - s) w0 (g0 - f)(y0, 0) + s w1 (g1 - f)(y1, 1),

    where the trajectory through (x, t) starts at y0 and ends at y1, and s is the smoothstep of t. A weight w
    is 1 where f has the same value at x and y, so F equals g0 at t = 0 and g1 at t = 1.

    This blend alone would erode thin parts. They are therefore advected separately and added by a bounded
    union, whose bound shrinks to 0 toward the other endpoint.
    """

    def __init__(self, motion: FlowMotion, endpoints: MorphEndpoints) -> None:
        self.motion = motion
        self.endpoints = endpoints
        self.grid = RegularGrid.from_bounds(endpoints.bounds, VELOCITY_GRID_SPACING)
        self.grid_bounds = self._convert_array_to_tensor(self.grid.bounds)
        self.grid_points = self._convert_array_to_tensor(self.grid.compute_points())
        self.velocity_grids = [
            self._sample_velocity_grid((interval + 0.5) / TIME_INTERVAL_COUNT)
            for interval in range(TIME_INTERVAL_COUNT)
        ]
        self.thin_part_weights: list[Tensor | None] = []
        for distances in endpoints.distance_grids.cpu().numpy():
            weights = compute_thin_part_weights(distances, endpoints.grid.spacing)
            self.thin_part_weights.append(
                None if weights is None else self._convert_array_to_tensor(weights[None])
            )

    def _convert_array_to_tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.endpoints.domain_bounds)

    def _reshape_vectors_to_grid(self, vectors: Tensor) -> Tensor:
        """Reshape `vectors` (N, D) at the grid points to (D, *grid.shape)."""
        return vectors.T.reshape(-1, *self.grid.shape).contiguous()

    def _sample_velocity_grid(self, time: float) -> Tensor:
        snapshot = self.motion.build_snapshot(time, self.endpoints)

        def compute_velocity(points: Tensor) -> Tensor:
            return self.motion.compute_velocity(append_time_coordinate(points, time), snapshot(points))

        velocities = self.motion.apply_function_in_chunks(compute_velocity, self.grid_points.cpu().numpy())
        return self._reshape_vectors_to_grid(self._convert_array_to_tensor(velocities))

    def _interpolate_velocity(self, events: Tensor, interval: int) -> Tensor:
        return interpolate_grid(self.velocity_grids[interval], self.grid_bounds, events[:, :-1])

    def _compute_displacement_grid(self, time: float, end: int) -> Tensor:
        """Compute the displacement (D, *grid.shape) of each grid point from `time` to t = `end` (0 or 1)."""
        if end:
            intervals = range(int(time * TIME_INTERVAL_COUNT), TIME_INTERVAL_COUNT)
        else:
            intervals = range(math.ceil(time * TIME_INTERVAL_COUNT))[::-1]
        events = append_time_coordinate(self.grid_points, time)
        for interval in intervals:
            next_time = (interval + end) / TIME_INTERVAL_COUNT
            velocity = partial(self._interpolate_velocity, interval=interval)
            events = integrate_midpoint_step(velocity, events, next_time - time)
            time = next_time
        return self._reshape_vectors_to_grid(events[:, :-1] - self.grid_points)

    def build_snapshot(self, time: float) -> FieldSnapshot:
        """Return the detailed field F at `time`."""
        coarse_snapshot = self.motion.build_snapshot(time, self.endpoints)
        end_snapshots = [self.motion.build_snapshot(end_time, self.endpoints) for end_time in (0.0, 1.0)]
        displacement_grids = [self._compute_displacement_grid(time, end) for end in (0, 1)]
        smoothstep = time**2 * (3 - 2 * time)
        blend_weights = (1 - smoothstep, smoothstep)

        def evaluate_field(points: Tensor) -> Tensor:
            coarse_values = coarse_snapshot(points)
            values = coarse_values
            thin_parts = []
            for end, blend_weight in enumerate(blend_weights):
                end_points = points + interpolate_grid(displacement_grids[end], self.grid_bounds, points)
                end_values = end_snapshots[end](end_points)
                end_distances = self.endpoints.interpolate_distances(end, end_points)
                falloff = compute_gaussian_weights(end_values - coarse_values, DETAIL_FALLOFF_WIDTH)
                values = values + blend_weight * falloff * (end_distances - end_values)
                weight_grid = self.thin_part_weights[end]
                if weight_grid is not None:
                    weights = interpolate_grid(weight_grid, self.endpoints.grid_bounds, end_points)[:, 0]
                    thin_parts.append((end_distances, blend_weight * MAX_THIN_PART_OFFSET * weights))
            for end_distances, max_offsets in thin_parts:
                values = compute_bounded_union(values, end_distances, max_offsets)
            return values

        return evaluate_field
