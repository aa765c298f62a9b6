"""Normalizing the two solids of a morph, and sampling their signed distances g0 and g1.

`Placement` factors out position, volume and optionally orientation, and interpolates them over time.
`MorphEndpoints` holds the normalized solids and their distance grids.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Annotated, NamedTuple, Self

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor, nn

from iarap.geometry.arrays import Array, compute_norms
from iarap.geometry.bounds import compute_bounds, pad_bounds
from iarap.geometry.grids import build_central_stencil, interpolate_grid, sample_distance_grid
from iarap.geometry.isosurface import ArrayFunction, RegularGrid
from iarap.geometry.mesh.core import Mesh
from iarap.geometry.mesh.decimation import decimate_mesh
from iarap.geometry.mesh.mass_properties import (
    compute_face_measures,
    compute_mass_properties,
    compute_outline_distances,
    sample_boundary,
)
from iarap.geometry.spatial import build_kd_tree
from iarap.geometry.transforms.rigid import fit_rotations
from iarap.models.fields.mesh import MeshField
from iarap.runtime.torch_threads import parallel_map
from iarap.settings import Range

# Both normalized solids lie within this distance of the origin, which is their common centroid.
NORMALIZED_RADIUS = 0.9
# Added per radian to the mean distance of an alignment, so that the smallest of equivalent rotations wins.
ROTATION_PENALTY = 0.004
ALIGNMENT_SAMPLE_COUNT = 4000

DOMAIN_PADDING = 0.15  # margin around the normalized solids, for the intermediate shapes
MAX_DISTANCE_MESH_FACES = 400_000  # a larger mesh is decimated before distance queries
# With the default grid, the larger surface intersects about TARGET_SURFACE_RESOLUTION^2 cells, unless that
# needs more than MAX_DEFAULT_RESOLUTION cells along the longest axis.
TARGET_SURFACE_RESOLUTION = 220
MAX_DEFAULT_RESOLUTION = 320

MorphResolution = Annotated[int | None, Range(8, 512)]


class SimilarityTransform(NamedTuple):
    """The map from normalized to input coordinates: input = center + scale * rotation @ normalized."""

    center: Array  # (D,)
    scale: float
    rotation: Array  # (D, D)

    def normalize_points(self, points: Array) -> Array:
        return (points - self.center) @ self.rotation / self.scale

    def denormalize_points(self, points: Array) -> Array:
        return self.scale * points @ self.rotation.T + self.center


def _build_rotation_matrix(rotation_vector: Array, dimensions: int) -> Array:
    """Return the matrix (D, D) of `rotation_vector` (3,), which must be parallel to z in 2D."""
    return Rotation.from_rotvec(rotation_vector).as_matrix()[:dimensions, :dimensions]


def _list_axis_alignments(source_covariance: Array, target_covariance: Array) -> Array:
    """List the rotation vectors (K, 3) that align the principal axes of two covariance matrices (D, D).

    The rotations map the eigenvectors of `source_covariance` to those of `target_covariance`. An eigenvector
    has an arbitrary sign, and is not unique if eigenvalues are equal. The candidates therefore include every
    sign combination for every subset of the axes.
    """
    dimensions = len(source_covariance)
    source_axes = np.linalg.eigh(source_covariance).eigenvectors
    target_axes = np.linalg.eigh(target_covariance).eigenvectors
    signs = np.array(list(product((0, 1, -1), repeat=dimensions)))
    # The small diagonal selects the smallest rotation where a subset leaves it underdetermined.
    # In 2D, the large z entry restricts the rotation to the xy plane.
    regularizer = np.diag([1e-6, 1e-6, 1e-6 if dimensions == 3 else 10])
    correlations = np.tile(regularizer, (len(signs), 1, 1))
    correlations[:, :dimensions, :dimensions] += np.einsum("ka,ia,ja->kij", signs, target_axes, source_axes)
    return Rotation.from_matrix(fit_rotations(correlations)).as_rotvec()


def _compute_chamfer_distance(first: Array, second: Array) -> float:
    """Compute the mean nearest-neighbor distance between `first` and `second`, over both directions."""
    distances_to_first, _ = build_kd_tree(first).query(second)
    distances_to_second, _ = build_kd_tree(second).query(first)
    return float(distances_to_first.mean() + distances_to_second.mean()) / 2


def _select_alignment(
    candidates: Array, source_points: Array, target_points: Array, has_correspondence: bool
) -> Array:
    """Select the rotation vector in `candidates` (K, 3) that minimizes the alignment error.

    The error is the distance from the rotated `source_points` to `target_points` (N, D), plus a penalty on
    the angle. The distance is the row-wise mean if `has_correspondence` is true, and otherwise the Chamfer
    distance.
    """

    def compute_alignment_error(rotation_vector: Array) -> float:
        rotated = source_points @ _build_rotation_matrix(rotation_vector, source_points.shape[1]).T
        if has_correspondence:
            distance = compute_norms(rotated - target_points).mean()
        else:
            distance = _compute_chamfer_distance(rotated, target_points)
        return float(distance + ROTATION_PENALTY * compute_norms(rotation_vector))

    return min(candidates, key=compute_alignment_error)


@dataclass(frozen=True)
class Placement:
    """The position, size and orientation of both solids. The field names are keys in stored files.

    Attributes:
        centres: (2, D) centroids of the solids, in input coordinates.
        volumes: (2,) volumes of the solids, in input coordinates.
        volume: The common volume of the normalized solids.
        turn: (3,) rotation vector from the orientation of the source to that of the target.
    """

    centres: list[list[float]]
    volumes: list[float]
    volume: float
    turn: list[float]

    @classmethod
    def from_solids(cls, solids: Sequence[Mesh], align: bool, landmarks: Array) -> Self:
        """Compute the placement of the source and target `solids`.

        If `align` is true, the rotation aligns their principal axes. Among such rotations, it minimizes the
        distance between the `landmarks` (2, L, D), or between the surfaces if L is 0.
        """
        dimensions = solids[0].vertices.shape[1]
        properties = [compute_mass_properties(solid) for solid in solids]
        max_volumes = []
        for solid, (volume, centroid, _) in zip(solids, properties, strict=True):
            radius = compute_norms(solid.vertices - centroid).max()
            max_volumes.append(volume * (NORMALIZED_RADIUS / radius) ** dimensions)
        source, target = properties
        unrotated = cls(
            centres=[source.centroid.tolist(), target.centroid.tolist()],
            volumes=[source.volume, target.volume],
            volume=float(min(max_volumes)),
            turn=[0.0, 0.0, 0.0],
        )
        if not align:
            return unrotated

        has_landmarks = bool(landmarks.size)
        if has_landmarks:
            points = list(landmarks)
        else:
            points = [
                sample_boundary(solid, ALIGNMENT_SAMPLE_COUNT, np.random.default_rng(0)) for solid in solids
            ]
        source_points = unrotated.interpolate_transform(0).normalize_points(points[0])
        target_points = unrotated.interpolate_transform(1).normalize_points(points[1])
        candidates = _list_axis_alignments(source.covariance, target.covariance)
        rotation_vector = _select_alignment(candidates, source_points, target_points, has_landmarks)
        return replace(unrotated, turn=rotation_vector.tolist())

    def interpolate_volume(self, time: float) -> float:
        """Return the target volume at `time`, in input coordinates."""
        return (1 - time) * self.volumes[0] + time * self.volumes[1]

    def interpolate_transform(self, time: float) -> SimilarityTransform:
        """Return the transform at `time`. Its center, volume scale and rotation angle are linear in time."""
        center = np.array([1 - time, time]) @ self.centres
        dimensions = len(center)
        scale = (self.interpolate_volume(time) / self.volume) ** (1 / dimensions)
        rotation = _build_rotation_matrix(time * np.array(self.turn), dimensions)
        return SimilarityTransform(center, scale, rotation)


def build_exact_sdf(solid: Mesh) -> ArrayFunction:
    """Return a function from points (N, D) to their signed distances (N,) from the boundary of `solid`."""
    if solid.vertices.shape[1] == 2:
        return partial(compute_outline_distances, solid)
    return MeshField(decimate_mesh(solid, MAX_DISTANCE_MESH_FACES)).sample


class MorphEndpoints(nn.Module):
    """The two normalized solids and their distance grids, which are exact near the surfaces.

    The grids are tensors on the device of this module.

    Args:
        solids: The source and the target, in normalized coordinates.
        resolution: The resolution of the distance grids, as for `build_grid`.
        allow_rotation: Whether to enlarge the domain so that it contains the solids in any orientation.

    Attributes:
        bounds: (2, D) domain of the morph, as a NumPy array.
        domain_bounds: The same domain as a tensor, on the device of this module.
        grid: The regular grid that covers the domain.
        grid_bounds: (2, D) bounds of that grid.
        distance_grids: (2, *grid.shape) samples of g0 and g1.
    """

    domain_bounds: Tensor
    grid_bounds: Tensor
    distance_grids: Tensor

    def __init__(self, solids: Sequence[Mesh], resolution: int | None, allow_rotation: bool) -> None:
        super().__init__()
        self.solids = list(solids)
        vertices = np.concatenate([solid.vertices for solid in solids])
        self.dimensions = vertices.shape[1]
        if allow_rotation:
            solid_bounds = pad_bounds(np.zeros(self.dimensions), compute_norms(vertices).max())
        else:
            solid_bounds = compute_bounds(vertices)
        self.bounds = pad_bounds(solid_bounds, DOMAIN_PADDING)
        self.grid = self.build_grid(resolution)
        grids = parallel_map(lambda solid: sample_distance_grid(self.grid, build_exact_sdf(solid)), solids)
        buffers = {
            "domain_bounds": self.bounds,
            "grid_bounds": self.grid.bounds,
            "distance_grids": np.stack(grids),
        }
        for name, array in buffers.items():
            self.register_buffer(name, torch.from_numpy(array).float(), persistent=False)

    @classmethod
    def from_placement(
        cls, solids: Sequence[Mesh], placement: Placement, resolution: int | None, allow_rotation: bool
    ) -> Self:
        """Normalize `solids` from input coordinates with `placement`, and build their endpoints."""
        normalized_solids = [
            solid.transform_vertices(placement.interpolate_transform(end).normalize_points)
            for end, solid in enumerate(solids)
        ]
        return cls(normalized_solids, resolution, allow_rotation)

    def build_grid(self, resolution: int | None) -> RegularGrid:
        """Build a grid over the domain, with `resolution` samples along its longest axis.

        If `resolution` is None, the spacing is derived from the surface area of the solids.
        """
        max_extent = float(np.ptp(self.bounds, axis=0).max())
        if resolution:
            return RegularGrid.from_bounds(self.bounds, max_extent / (resolution - 1))
        spacing = max_extent / MAX_DEFAULT_RESOLUTION
        if self.dimensions == 3:
            max_area = max(compute_face_measures(solid).sum() for solid in self.solids)
            spacing = max(spacing, float(np.sqrt(max_area)) / TARGET_SURFACE_RESOLUTION)
        return RegularGrid.from_bounds(self.bounds, spacing)

    def interpolate_distances(self, end: int, points: Tensor) -> Tensor:
        """Return g0 (`end` = 0) or g1 (`end` = 1) at `points` (N, D), as (N,)."""
        distances = interpolate_grid(self.distance_grids[end, None], self.grid_bounds, points.float())
        return distances[:, 0].to(points.dtype)

    def estimate_gradients(self, end: int, points: Tensor) -> Tensor:
        """Estimate the gradients (N, D) of g0 or g1 at `points` (N, D), by central differences."""
        stencil = build_central_stencil(points, self.grid.spacing / 2, self.dimensions)
        forward, backward = self.interpolate_distances(end, stencil.flatten(0, 2)).view(stencil.shape[:3])
        return (forward - backward).T / self.grid.spacing

    def sample_interior(self, count: int, rng: np.random.Generator) -> Array:
        """Sample points (2, count, D) uniformly inside each solid, in random order."""
        grids = self.distance_grids.cpu().numpy()
        cell_indices = np.stack([rng.choice(np.argwhere(grid < 0), count) for grid in grids])
        jitter = rng.uniform(-0.5, 0.5, cell_indices.shape)
        return self.grid.origin + self.grid.spacing * (cell_indices + jitter)
