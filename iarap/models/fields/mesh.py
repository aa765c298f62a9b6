"""Distance fields of triangle meshes, computed by closest-point queries and generalized winding numbers."""

from functools import cached_property
from typing import Any

import igl
import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from iarap.geometry.arrays import Array, normalize_rows
from iarap.geometry.bounds import compute_bounds, compute_bounds_diagonal, pad_bounds
from iarap.geometry.mesh.core import (
    Mesh,
    compute_area_vectors,
    compute_face_areas,
    compute_surface_bounds,
    sample_surface,
)
from iarap.geometry.mesh.queries import TriangleTree
from iarap.geometry.mesh.repair import orient_faces
from iarap.geometry.mesh.topology import is_closed, weld_vertices
from iarap.geometry.spatial import build_kd_tree, run_spatially_sorted_query
from iarap.models.fields.base import Field, attach_gradients

# These lengths are fractions of the diagonal of the mesh's bounding box.
BOUNDS_PADDING_FRACTION = 0.02
ON_SURFACE_TOLERANCE = 1e-6  # a closer point takes the face normal as its gradient
SIGN_TEST_OFFSET = 1e-4  # along that normal, where the winding number gives such a point its sign
INTERNAL_TEST_OFFSET = 1e-3  # to each side of a face, to test whether the face is internal

BOUNDARY_SAMPLE_COUNT = 50_000
INTERNAL_TEST_SAMPLE_COUNT = 4000  # of those samples, to estimate the fraction of internal faces
MIN_INTERNAL_FRACTION = 0.002  # of the area; below it, internal faces need no correction


class MeshField(Field):
    """The exact distance to `mesh`, which may have holes, overlapping parts and inconsistent orientation.

    With `signed=False` the distance is unsigned, and the mesh need not enclose a volume.
    """

    def __init__(self, mesh: Mesh, signed: bool = True) -> None:
        super().__init__()
        vertices = np.ascontiguousarray(mesh.vertices, np.float64)
        faces = np.ascontiguousarray(mesh.faces, np.int64)
        self.mesh = Mesh(vertices, faces)
        self.signed = signed
        self.box = compute_surface_bounds(self.mesh)

    def __reduce__(self) -> tuple[Any, ...]:
        return MeshField, (self.mesh, self.signed)  # another process rebuilds the trees

    @cached_property
    def _distance_tree(self) -> TriangleTree:
        return TriangleTree(self.mesh)

    @cached_property
    def _winding_tree(self) -> Any:
        oriented_mesh = self.mesh if is_closed(self.mesh) else orient_faces(weld_vertices(self.mesh))
        tree = igl.FastWindingNumberBVH()
        tree.init(*oriented_mesh)
        return tree

    @cached_property
    def _boundary_tree(self) -> KDTree | None:
        """A k-d tree of samples on the solid's boundary.

        It is None if internal faces are less than `MIN_INTERNAL_FRACTION` of the mesh's area.
        """
        points, normals = sample_surface(self.mesh, BOUNDARY_SAMPLE_COUNT, np.random.default_rng(0))
        tested = slice(INTERNAL_TEST_SAMPLE_COUNT)
        if self._is_internal(points[tested], normals[tested]).mean() < MIN_INTERNAL_FRACTION:
            return None
        return build_kd_tree(points[~self._is_internal(points, normals)])

    def bounds(self, level: float = 0.0) -> Array:
        padding = max(level, 0) + BOUNDS_PADDING_FRACTION * compute_bounds_diagonal(self.box)
        return pad_bounds(self.box, padding)

    def compute_winding_numbers(self, points: Array) -> Array:
        """Return the absolute winding numbers (N,) at `points` (N, 3): about 1 inside, and 0 outside."""
        query = self._winding_tree.winding_number
        return np.abs(run_spatially_sorted_query(query, np.ascontiguousarray(points, np.float64)))

    def contains_points(self, points: Array) -> Array:
        """Return a mask (N,) of the `points` (N, 3) that are inside the mesh."""
        return self.compute_winding_numbers(points) > 0.5

    def find_closest_points(self, points: Array) -> tuple[Array, Array, Array]:
        """Return the distances (N,), closest face indices (N,) and closest points (N, 3) for `points`."""
        return run_spatially_sorted_query(
            self._distance_tree.find_closest_points, np.ascontiguousarray(points)
        )

    def sample_surface(self, count: int, rng: np.random.Generator) -> Array:
        """Return random points (count, 3) on the mesh, distributed uniformly by area."""
        points, _ = sample_surface(self.mesh, count, rng)
        return points

    def _is_internal(self, points: Array, normals: Array) -> Array:
        """Return a mask (N,) of the surface `points` (N, 3) that have the solid on both sides.

        That is the case where two parts overlap. `normals` (N, 3) are unit vectors of either orientation.
        """
        offsets = INTERNAL_TEST_OFFSET * compute_bounds_diagonal(self.box) * normals
        return self.contains_points(points + offsets) & self.contains_points(points - offsets)

    def evaluate_with_gradient(self, points: Tensor) -> tuple[Tensor, Tensor]:
        queries = points.detach().cpu().double().numpy()
        diagonal = compute_bounds_diagonal(self.box)
        distances, face_indices, closest_points = self.find_closest_points(queries)
        gradients = normalize_rows(queries - closest_points)
        is_on_surface = distances < ON_SURFACE_TOLERANCE * diagonal
        touched_faces = self.mesh.faces[face_indices[is_on_surface]]
        gradients[is_on_surface] = normalize_rows(compute_area_vectors(self.mesh.vertices[touched_faces]))
        if self.signed:
            offset = SIGN_TEST_OFFSET * diagonal
            is_inside = self.contains_points(queries + offset * gradients * is_on_surface[:, None])
            if self._boundary_tree is not None:
                # Where the closest face is internal, measure the distance to the solid's boundary instead.
                is_internal = self._is_internal(closest_points[is_inside], gradients[is_inside])
                indices = np.flatnonzero(is_inside)[is_internal]
                distances[indices] = self._boundary_tree.query(queries[indices], eps=0.02)[0]
            distances[is_inside] *= -1
            gradients[is_inside] *= -1
        return torch.from_numpy(distances).to(points), torch.from_numpy(gradients).to(points)

    def forward(self, points: Tensor) -> Tensor:
        return attach_gradients(points, *self.evaluate_with_gradient(points))


class ThickenedField(Field):
    """The union of a solid and the offset volume of open surfaces.

    Args:
        body: The signed field of the solid.
        sheets: The open surfaces, which enclose no volume.
        radius: The offset distance, which is half of the resulting thickness.
    """

    def __init__(self, body: MeshField, sheets: Mesh, radius: float) -> None:
        super().__init__()
        self.body = body
        self.sheets = MeshField(sheets, signed=False)
        self.radius = radius
        body_area = compute_face_areas(body.mesh).sum()
        sheet_area = 2 * compute_face_areas(sheets).sum()  # of both sides
        self.sheet_area_fraction = sheet_area / (body_area + sheet_area)

    def bounds(self, level: float = 0.0) -> Array:
        return compute_bounds(np.vstack([self.body.bounds(level), self.sheets.bounds(level + self.radius)]))

    def contains_points(self, points: Array) -> Array:
        """Return a mask (N,) of the `points` (N, 3) that are inside the union."""
        return self.body.contains_points(points) | (self.sheets.find_closest_points(points)[0] < self.radius)

    def sample_surface(self, count: int, rng: np.random.Generator) -> Array:
        """Return random points (count, 3) on the solid and on both offset surfaces, in proportion to area."""
        sheet_points, normals = sample_surface(self.sheets.mesh, count, rng)
        sheet_points += self.radius * rng.choice([-1, 1], (count, 1)) * normals
        is_on_sheet = rng.random((count, 1)) < self.sheet_area_fraction
        return np.where(is_on_sheet, sheet_points, self.body.sample_surface(count, rng))

    def evaluate_with_gradient(self, points: Tensor) -> tuple[Tensor, Tensor]:
        body_values, body_gradients = self.body.evaluate_with_gradient(points)
        sheet_values, sheet_gradients = self.sheets.evaluate_with_gradient(points)
        sheet_values = sheet_values - self.radius
        is_sheet_closer = sheet_values < body_values
        values = torch.where(is_sheet_closer, sheet_values, body_values)
        gradients = torch.where(is_sheet_closer[:, None], sheet_gradients, body_gradients)
        return values, gradients

    def forward(self, points: Tensor) -> Tensor:
        return attach_gradients(points, *self.evaluate_with_gradient(points))
