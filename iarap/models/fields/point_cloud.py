"""The signed distance field of an oriented point cloud."""

from functools import cached_property, partial
from typing import Any

import igl
import numpy as np
import torch
from torch import Tensor

from iarap.geometry.arrays import Array, compute_norms, normalize_rows
from iarap.geometry.bounds import compute_bounds, compute_bounds_diagonal, pad_bounds
from iarap.geometry.spatial import build_kd_tree, run_spatially_sorted_query
from iarap.geometry.transforms.rotations import build_tangent_frames
from iarap.models.fields.base import Field, attach_gradients

NEIGHBOR_COUNT = 8
MAX_WINDING_POINTS = 100_000  # a larger cloud is subsampled for the winding number
BOUNDS_PADDING_FRACTION = 0.03  # of the diagonal
MAX_SAMPLING_AREA_RATIO = 10  # to the median area; an outlier has a large area, but represents no surface
# Tangent planes are blended within this distance of the nearest point, in units of the local point spacing.
BLEND_RADIUS = 2
# At a sharp edge the radius is smaller, since the planes would extend past the edge as spurious surfaces.
SHARP_EDGE_BLEND_RADIUS = 0.5
SHARP_EDGE_THRESHOLD = 0.95  # the mean of the neighbors' unit normals is shorter than this at a sharp edge


def _build_equilateral_triangles(centers: Array, normals: Array, areas: Array) -> Array:
    """Return the corners (N, 3, 3) of triangles with `centers` (N, 3), `normals` (N, 3) and `areas` (N,)."""
    tangents = build_tangent_frames(torch.from_numpy(normals), torch.zeros(len(normals))).numpy()[:, :2]
    angles = 2 * np.pi / 3 * np.arange(3)
    planar_corners = np.c_[np.cos(angles), np.sin(angles)]
    circumradii = np.sqrt(areas / (0.75 * np.sqrt(3)))
    return centers[:, None] + circumradii[:, None, None] * (planar_corners @ tangents)


class PointCloudField(Field):
    """The signed distance to a cloud of `points` (N, 3) with consistently oriented `normals` (N, 3).

    Within the blend radius of a point, it is a Gaussian-weighted mean of the distances to the nearest tangent
    planes. Beyond that radius, it is the distance to the nearest point, signed by the winding number, which
    closes the holes of a scan.
    """

    def __init__(self, points: Array, normals: Array) -> None:
        super().__init__()
        self.points, unique_indices = np.unique(points.astype(np.float64), axis=0, return_index=True)
        self.normals = normalize_rows(normals[unique_indices].astype(np.float64))
        self.tree = build_kd_tree(self.points)
        query = partial(self.tree.query, k=[NEIGHBOR_COUNT + 1], workers=torch.get_num_threads())
        neighborhood_radii = run_spatially_sorted_query(query, self.points)[0][:, 0]
        self.areas = np.pi * neighborhood_radii**2 / NEIGHBOR_COUNT  # (N,) surface area per point
        # By the divergence theorem, this flux is three times the volume if the normals point outward.
        flux = np.einsum("n,ni,ni->", self.areas, self.normals, self.points - self.points.mean(0))
        if flux < 0:
            self.normals *= -1

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_winding_tree"}

    @cached_property
    def _winding_tree(self) -> Any:
        """A winding-number BVH of one triangle per point. libigl would rebuild a BVH of points per query."""
        indices = np.random.default_rng(0).permutation(len(self.points))[:MAX_WINDING_POINTS]
        areas = self.areas[indices] * len(self.points) / len(indices)
        triangles = _build_equilateral_triangles(self.points[indices], self.normals[indices], areas)
        vertices = triangles.reshape(-1, 3)
        tree = igl.FastWindingNumberBVH()
        tree.init(vertices, np.arange(len(vertices)).reshape(-1, 3))
        return tree

    def bounds(self, level: float = 0.0) -> Array:
        box = compute_bounds(self.points)
        return pad_bounds(box, max(level, 0) + BOUNDS_PADDING_FRACTION * compute_bounds_diagonal(box))

    def sample_surface(self, count: int, rng: np.random.Generator) -> Array:
        """Return random points (count, 3) of the cloud, in proportion to the area that each represents."""
        weights = np.minimum(self.areas, MAX_SAMPLING_AREA_RATIO * np.median(self.areas))
        return self.points[rng.choice(len(self.points), count, p=weights / weights.sum())]

    def compute_winding_numbers(self, points: Array) -> Array:
        """Return the winding numbers (N,) at `points` (N, 3): about 1 inside, and 0 outside."""
        query = self._winding_tree.winding_number
        return run_spatially_sorted_query(query, np.ascontiguousarray(points, np.float64))

    def contains_points(self, points: Array) -> Array:
        """Return a mask (N,) of the `points` (N, 3) that are inside the surface."""
        return self.compute_winding_numbers(points) > 0.5

    def evaluate_with_gradient(self, points: Tensor) -> tuple[Tensor, Tensor]:
        queries = points.detach().cpu().double().numpy()
        query = partial(self.tree.query, k=NEIGHBOR_COUNT, eps=0.02, workers=torch.get_num_threads())
        distances, neighbor_indices = run_spatially_sorted_query(query, queries)
        offsets = queries[:, None] - self.points[neighbor_indices]
        normals = self.normals[neighbor_indices]
        spacings = np.sqrt(self.areas[neighbor_indices].mean(1))
        weights = np.exp((distances[:, :1] ** 2 - distances**2) / (0.5 * spacings[:, None] ** 2))
        weights /= weights.sum(1, keepdims=True)
        values = np.einsum("nk,nki,nki->n", weights, offsets, normals)
        gradients = normalize_rows(np.einsum("nk,nki->ni", weights, normals))

        is_sharp = compute_norms(normals.mean(1)) < SHARP_EDGE_THRESHOLD
        is_far = distances[:, 0] > spacings * np.where(is_sharp, SHARP_EDGE_BLEND_RADIUS, BLEND_RADIUS)
        if is_far.any():
            signs = np.where(self.contains_points(queries[is_far]), -1.0, 1.0)
            values[is_far] = signs * compute_norms(offsets[is_far, 0])
            gradients[is_far] = signs[:, None] * normalize_rows(offsets[is_far, 0])
        return torch.from_numpy(values).to(points), torch.from_numpy(gradients).to(points)

    def forward(self, points: Tensor) -> Tensor:
        return attach_gradients(points, *self.evaluate_with_gradient(points))
