"""Morphing between two poses of one mesh, in which each vertex moves to its corresponding vertex."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from iarap.errors import check_time
from iarap.formats.shape_io import SHAPE_SUFFIXES
from iarap.geometry.arrays import Array, compute_dot_products, compute_norms, segment_sum
from iarap.geometry.bounds import Normalization, compute_bbox_diagonal, compute_bounds, pad_bounds
from iarap.geometry.graphs import list_half_edges
from iarap.geometry.grids import sample_distance_grid
from iarap.geometry.isosurface import RegularGrid
from iarap.geometry.mesh.core import (
    Mesh,
    compute_face_areas,
    compute_vertex_area_vectors,
    compute_vertex_normals,
    mask_referenced_vertices,
    sample_faces,
)
from iarap.geometry.mesh.mass_properties import compute_signed_volume
from iarap.geometry.mesh.topology import find_first_coincident_points, is_closed
from iarap.geometry.patches.meshing import build_triangle_patches
from iarap.models.fields.base import DEFAULT_RESOLUTION, Field
from iarap.models.fields.grid import GridField
from iarap.models.maps.paths import PathNetwork, compute_path_displacements
from iarap.models.serialization import Storable
from iarap.morphing.endpoints import build_exact_sdf
from iarap.morphing.morph import MAX_VOLUME_ITERATIONS, VOLUME_TOLERANCE, MorphFrame, check_stored_faces
from iarap.shapes.loading import load_shape
from iarap.shapes.types import MeshShape
from iarap.training.interpolation import PATCH_POOL_SIZE, InterpolationSampler

# The fraction of the source's coincident vertices that must also coincide in the target.
MIN_SHARED_SEAM_FRACTION = 0.9
# A vertex is static if it moves by at most this fraction of both the maximum displacement and the diagonal.
STATIC_DISPLACEMENT_RATIO = 0.003
MIN_VOLUME_AREA_RATIO = 1e-4  # volume / area^1.5, below which a mesh counts as enclosing no volume
# A vertex with at least this displacement, in normalized coordinates, receives the full volume offset.
FULL_OFFSET_DISPLACEMENT = 0.05
OFFSET_VOLUME_TOLERANCE = 0.1 * VOLUME_TOLERANCE  # relative to the target volume
FIELD_PADDING = 0.05  # around the distance grid of a frame, as a fraction of the diagonal
JACOBIAN_REGULARIZATION = 1e-9


def has_vertex_correspondence(source: Mesh, target: Mesh) -> bool:
    """Return whether `source` and `target` are two poses of one mesh.

    Equal face arrays are not sufficient, because all triangle soups of equal size have them. The vertices
    that coincide in `source` must therefore also coincide in `target`. A mirrored mesh with equal faces is
    rejected, because its orientation is inverted, which no continuous motion produces.
    """
    if len(source.vertices) != len(target.vertices) or not np.array_equal(source.faces, target.faces):
        return False
    source_representatives = find_first_coincident_points(source.vertices)
    target_representatives = find_first_coincident_points(target.vertices)
    is_seam = source_representatives != np.arange(len(source.vertices))
    coincides_in_target = target_representatives[source_representatives] == target_representatives
    if is_seam.any() and np.mean(coincides_in_target[is_seam]) < MIN_SHARED_SEAM_FRACTION:
        return False
    is_mirrored = compute_signed_volume(source) * compute_signed_volume(target) < 0 and is_closed(source)
    return bool(len(source.faces)) and not is_mirrored


def _is_mesh_source(source: Any) -> bool:
    """Return whether `source` may be a mesh, without loading it."""
    if isinstance(source, str | os.PathLike):
        return Path(source).suffix.lower() in SHAPE_SUFFIXES
    is_pair = isinstance(source, tuple | list) and len(source) == 2
    return hasattr(source, "faces") or (is_pair and np.shape(source[0])[1:] == (3,))


def load_matched_meshes(source: Any, target: Any) -> list[MeshShape] | None:
    """Load `source` and `target` if they are two poses of one mesh, and otherwise return None."""
    if not (_is_mesh_source(source) and _is_mesh_source(target)):
        return None
    source_shape = load_shape(source)
    target_shape = load_shape(target)
    if not (isinstance(source_shape, MeshShape) and isinstance(target_shape, MeshShape)):
        return None
    if not has_vertex_correspondence(source_shape.mesh, target_shape.mesh):
        return None
    return [source_shape, target_shape]


def fit_vertex_jacobians(rest: Mesh, posed_vertices: Array) -> Array:
    """Fit a Jacobian per vertex that maps its edges and normal in `rest` to those at `posed_vertices`.

    Args:
        rest: The mesh in its rest pose.
        posed_vertices: (V, 3) posed positions of its vertices.

    Returns:
        The least-squares maps (V, 3, 3). Coincident vertices get the same map.
    """
    vertex_count = len(posed_vertices)
    representatives = find_first_coincident_points(rest.vertices)
    welded_faces = representatives[rest.faces]
    half_edges = list_half_edges(welded_faces)
    origins, destinations = np.vstack([half_edges, half_edges[:, ::-1]]).T
    rest_edges = rest.vertices[destinations] - rest.vertices[origins]
    posed_edges = posed_vertices[destinations] - posed_vertices[origins]

    # Each normal is scaled by the total length of the incident edges, so that it scales with the mesh.
    rest_lengths = np.bincount(origins, compute_norms(rest_edges), vertex_count)[:, None]
    posed_lengths = np.bincount(origins, compute_norms(posed_edges), vertex_count)[:, None]
    rest_normals = rest_lengths * compute_vertex_normals(Mesh(rest.vertices, welded_faces))
    posed_normals = posed_lengths * compute_vertex_normals(Mesh(posed_vertices, welded_faces))

    def compute_covariances_with_rest(edges: Array, normals: Array) -> Array:
        edge_products = segment_sum(origins, edges[:, :, None] * rest_edges[:, None], vertex_count)
        return edge_products + normals[:, :, None] * rest_normals[:, None]

    rest_covariances = compute_covariances_with_rest(rest_edges, rest_normals)
    cross_covariances = compute_covariances_with_rest(posed_edges, posed_normals)
    # The regularizer biases each map toward the identity, which is also the map of a vertex without edges.
    scales = rest_lengths[..., None]
    regularizer = (JACOBIAN_REGULARIZATION * scales**2 + (scales == 0)) * np.eye(3)
    jacobians = np.linalg.solve(rest_covariances + regularizer, (cross_covariances + regularizer).mT).mT
    return jacobians[representatives]


class MatchedMorph(Storable, kind="matched_morph"):
    """A morph that moves the vertices of a mesh along learned paths. Times range from 0 to 1.

    If `static_indices` is non-empty, both endpoints use the same normalization. Otherwise each endpoint is
    normalized separately, so that the paths represent only the change of shape.

    Args:
        paths: The network that predicts the path of a vertex from its two normalized positions.
        sizes: The vertex count and the face count. The meshes are stored as buffers.
        correct: Whether to offset each frame of a closed mesh so that it has the target volume.
    """

    dimensions = 3
    ends: Tensor  # (2, V, 3) vertices of the source and the target, in input coordinates
    faces: Tensor  # (F, 3)

    def __init__(self, paths: PathNetwork, sizes: Sequence[int], correct: bool) -> None:
        super().__init__()
        self.paths = paths
        self.register_buffer("ends", torch.empty(2, sizes[0], 3, dtype=torch.float64))
        self.register_buffer("faces", torch.empty(sizes[1], 3, dtype=torch.int32))

    @classmethod
    def from_meshes(cls, paths: PathNetwork, source: Mesh, target_vertices: Array, correct: bool) -> Self:
        """Build the morph from `source` to the same mesh at `target_vertices` (V, 3)."""
        morph = cls(paths, [len(source.vertices), len(source.faces)], correct)
        morph.ends.copy_(torch.from_numpy(np.stack([source.vertices, target_vertices])))
        morph.faces.copy_(torch.from_numpy(np.array(source.faces)))
        return morph

    def get_solid(self, end: int) -> Mesh:
        """Return the source (`end` = 0) or the target (`end` = 1), in input coordinates."""
        return Mesh(self.ends[end].cpu().numpy().copy(), self._checked_faces)

    @cached_property
    def _checked_faces(self) -> Array:
        faces = self.faces.cpu().numpy().astype(np.int64)
        check_stored_faces(faces, self.ends.shape[1])
        return faces

    @cached_property
    def _is_referenced(self) -> Array:
        """A mask (V,) of the vertices that belong to a face."""
        return mask_referenced_vertices(self.get_solid(0))

    @cached_property
    def volumes(self) -> list[float] | None:
        """The signed volumes of the source and the target, or None unless both enclose a volume."""
        volumes = []
        for end in (0, 1):
            solid = self.get_solid(end)
            if not is_closed(solid):
                return None
            volume = compute_signed_volume(solid)
            if not abs(volume) > MIN_VOLUME_AREA_RATIO * compute_face_areas(solid).sum() ** 1.5:
                return None
            volumes.append(volume)
        return volumes

    def interpolate_volume(self, time: float) -> float:
        """Return the target volume at `time` in input coordinates, or 0 if `volumes` is None."""
        return abs(float(np.interp(time, [0, 1], self.volumes or [0, 0])))

    @cached_property
    def static_indices(self) -> Array:
        """The indices of the referenced vertices whose displacement between the endpoints is negligible.

        The tolerance is `STATIC_DISPLACEMENT_RATIO` times the smaller of the maximum displacement and the
        bounding box diagonal.
        """
        source_vertices = self.get_solid(0).vertices
        distances = compute_norms(self.get_solid(1).vertices - source_vertices)
        reference_length = min(distances.max(), compute_bbox_diagonal(source_vertices))
        is_static = distances <= STATIC_DISPLACEMENT_RATIO * reference_length
        return np.flatnonzero(self._is_referenced & is_static)

    @cached_property
    def _normalizations(self) -> list[Normalization]:
        """The normalizations of the source and the target."""
        source = Normalization.from_samples(self.get_solid(0).vertices[self._is_referenced])
        if len(self.static_indices):
            return [source, source]
        if self.volumes:
            length_scales = np.cbrt(self.volumes)
        else:
            length_scales = [compute_face_areas(self.get_solid(end)).sum() ** 0.5 for end in (0, 1)]
        target_center = self.get_solid(1).vertices[self._is_referenced].mean(0)
        target_scale = source.scale * length_scales[1] / length_scales[0]
        return [source, Normalization(tuple(target_center.tolist()), target_scale)]

    def interpolate_normalization(self, time: float) -> Normalization:
        """Return the normalization at `time`. Its center and the cube of its scale are linear in time."""
        weights = np.array([1 - time, time])
        centers, scales = zip(*self._normalizations, strict=True)
        center = weights @ centers
        scale = np.cbrt(weights @ np.power(scales, 3))
        return Normalization(tuple(center.tolist()), float(scale))

    @cached_property
    def normalized_vertices(self) -> Array:
        """The source and target positions (V, 2, 3) of each vertex, each in its endpoint's normalization."""
        positions = [
            self._normalizations[end].normalize_points(self.get_solid(end).vertices) for end in (0, 1)
        ]
        return np.stack(positions, 1)

    @cached_property
    def _vertex_paths(self) -> Array:
        """The parameters of each vertex's path, for `compute_path_displacements`."""
        return self.apply_function_in_chunks(
            lambda positions: self.paths(*positions.unbind(1)), self.normalized_vertices.astype(np.float32)
        )

    @cached_property
    def _representatives(self) -> Array:
        """For each vertex, the index (V,) of the first vertex that coincides with it at both endpoints."""
        in_source = find_first_coincident_points(self.get_solid(0).vertices)
        in_target = find_first_coincident_points(self.get_solid(1).vertices)
        return np.where(in_target[in_source] == in_target, in_source, np.arange(len(in_source)))

    def _offset_mesh_to_volume(self, mesh: Mesh, target_volume: float) -> tuple[Mesh, float]:
        """Offset `mesh` along its normals to the signed `target_volume`, by Newton's method.

        Vertices that do not move between the endpoints are not offset.

        Returns:
            The offset mesh, and the offset distance.
        """
        representatives = self._representatives
        area_vectors = compute_vertex_area_vectors(Mesh(mesh.vertices, representatives[mesh.faces]))
        area_vectors = area_vectors[representatives]
        distances = compute_norms(self.normalized_vertices[:, 0] - self.normalized_vertices[:, 1])
        weights = np.minimum(1, distances / FULL_OFFSET_DISPLACEMENT)
        directions = area_vectors * (weights / np.maximum(compute_norms(area_vectors), 1e-300))[:, None]
        is_representative = representatives == np.arange(len(representatives))
        volume_derivative = compute_dot_products(directions, area_vectors)[is_representative].sum()

        offset = 0.0
        offset_mesh = mesh
        for _ in range(MAX_VOLUME_ITERATIONS):
            volume_deficit = target_volume - compute_signed_volume(offset_mesh)
            if abs(volume_deficit) <= OFFSET_VOLUME_TOLERANCE * abs(target_volume) or not volume_derivative:
                break
            offset += volume_deficit / volume_derivative
            offset_mesh = Mesh(mesh.vertices + offset * directions, mesh.faces)
        return offset_mesh, offset

    def _interpolate_vertices(self, time: float) -> Array:
        """Return the vertices (V, 3) at `time` in input coordinates, without the volume offset."""

        def compute_displacements(paths: Tensor) -> Tensor:
            return compute_path_displacements(paths, paths.new_full((1, 1), time))[0]

        displacements = self.apply_function_in_chunks(compute_displacements, self._vertex_paths)
        if not len(self.static_indices):  # the normalization accounts for the translation
            displacements = displacements - displacements[self._is_referenced].mean(0, np.float64)
        normalization = self.interpolate_normalization(time)
        return normalization.denormalize_points(self.normalized_vertices[:, 0] + displacements)

    def extract_frame(self, time: float, resolution: int | None = None) -> MorphFrame:
        """Return the frame at `time`. `resolution` is ignored, because the mesh connectivity is fixed."""
        check_time(time)
        if time in (0, 1):
            return MorphFrame(time, self.get_solid(int(time)), self.interpolate_volume(time), 0.0)
        mesh = Mesh(self._interpolate_vertices(time), self._checked_faces)
        if not self.volumes:
            return MorphFrame(time, mesh, 0.0, 0.0)
        raw_volume = abs(compute_signed_volume(mesh))
        offset = 0.0
        if self.settings["correct"]:
            target_volume = np.sign(self.volumes[0]) * self.interpolate_volume(time)
            mesh, offset = self._offset_mesh_to_volume(mesh, target_volume)
        return MorphFrame(time, mesh, raw_volume, float(offset))

    def extract(self, time: float, resolution: int | None = None) -> Mesh:
        """Return the mesh at `time`. `resolution` is ignored."""
        return self.extract_frame(time).mesh

    def at(self, time: float) -> Field:
        """Return the signed distance to the mesh at `time`, sampled on a grid."""
        mesh = self.extract(time)
        padding = FIELD_PADDING * compute_bbox_diagonal(mesh.vertices[self._is_referenced])
        bounds = pad_bounds(compute_bounds(mesh.vertices[self._is_referenced]), padding)
        grid = RegularGrid.from_bounds(bounds, np.ptp(bounds, axis=0).max() / (DEFAULT_RESOLUTION // 2))
        if compute_signed_volume(mesh) < 0:
            mesh = Mesh(mesh.vertices, mesh.faces[:, ::-1])
        distances = sample_distance_grid(grid, build_exact_sdf(mesh))
        return GridField.of(distances, grid.bounds).to(self.device)

    def forward(self, points: Tensor, time: float) -> Tensor:
        """Return the values (N,) at `points` (N, 3) and `time`, which are negative inside the shape.

        Each call recomputes a distance grid. For repeated queries at one `time`, reuse the result of `at`.
        """
        return self.at(time)(points)


def build_matched_sampler(morph: MatchedMorph, seed: int) -> InterpolationSampler:
    """Build the sampler that trains the paths of `morph`.

    Its patches are triangles of the mesh, so that parts in contact can move independently.
    """
    rng = np.random.default_rng(seed)
    positions = torch.from_numpy(morph.normalized_vertices)
    faces = sample_faces(morph.get_solid(0), PATCH_POOL_SIZE, rng)
    corners = positions[faces].float()  # (patch, corner, endpoint, 3)
    source_patches = build_triangle_patches(corners[:, :, 0], corners.new_zeros(PATCH_POOL_SIZE))
    pinned_indices = rng.permutation(morph.static_indices)[:PATCH_POOL_SIZE]
    return InterpolationSampler(source_patches, corners[:, :, 1], positions[pinned_indices].float(), seed)
