"""Local patch meshing (section 3.1 of the paper): small meshes on the level sets of a field."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from iarap.geometry.arrays import Array
from iarap.geometry.graphs import deduplicate_edges
from iarap.geometry.patches.disks import Disk
from iarap.geometry.patches.level_sets import TensorFunction, ValueAndGradientFunction, project_to_level_sets
from iarap.geometry.transforms.rotations import build_tangent_frames

MIN_AREA_RATIO = 0.25  # a triangle has collapsed if projection leaves a smaller fraction of its area
MAX_PROJECTION_DISTANCE = 0.5  # in radii; a vertex that moves farther is on another part of the shape
SQUARING_COUNT = 4  # the power iteration for a patch's normal raises a matrix to the power 2^SQUARING_COUNT
EVALUATION_CHUNK_SIZE = 1 << 14  # in points


class Patches(NamedTuple):
    """P small meshes of K vertices, with the same T triangles and E edges."""

    vertices: Tensor  # (P, K, 3)
    levels: Tensor  # (P,) the field's value on each patch
    axes: Tensor  # (P, 3, 3) principal axes as rows, with the normal last
    weights: Tensor  # (P, E) cotangent weights divided by twice the patch's area
    moments: Tensor  # (P, 2, K) maps vertices to the covariance of their edges with the first two axes
    triangles: Tensor  # (T, 3)
    incidence: Tensor  # (E, K) maps vertices to edge vectors
    stiffness: Tensor  # (P,) the weight of each patch in a loss; 1 without hints

    @property
    def centres(self) -> Tensor:
        return self.vertices[:, 0]

    @property
    def normals(self) -> Tensor:
        return self.axes[:, 2]

    def select_patches(self, indices: Tensor) -> Patches:
        """Return the patches at `indices` (M,)."""
        names = ("vertices", "levels", "axes", "weights", "moments", "stiffness")
        return self._replace(**{name: getattr(self, name).index_select(0, indices) for name in names})


def find_opposite_edges(triangles: Array) -> tuple[Array, Array]:
    """Return the edges (E, 2) of `triangles` (T, 3), and the edge index (T, 3) opposite to each corner."""
    opposite_edges = np.stack([np.roll(triangles, -1, 1), np.roll(triangles, -2, 1)], -1)
    edges, edge_indices = deduplicate_edges(opposite_edges.reshape(-1, 2))
    return edges, edge_indices.reshape(-1, 3)


def compute_half_cotangents(corners: Tensor) -> tuple[Tensor, Tensor]:
    """Return half the cotangent (..., 3) at the `corners` (..., 3, 3) of triangles, and their areas (...).

    The weight w_ij of an edge in Eq. 7 is the sum of these values over the corners opposite to it.
    """
    to_next = corners.roll(-1, -2) - corners
    to_previous = corners.roll(1, -2) - corners
    areas = torch.linalg.cross(to_next[..., 0, :], to_previous[..., 0, :]).norm(dim=-1) / 2
    return (to_next * to_previous).sum(-1) / (4 * areas[..., None]).clamp(min=1e-30), areas


def compute_principal_axes(edge_vectors: Tensor, weights: Tensor, initial_normals: Tensor) -> Tensor:
    """Fit a plane to the `edge_vectors` (P, E, 3) of each patch, with `weights` (P, E).

    The normal is found by power iteration from `initial_normals` (P, 3). Repeated squaring of the adjugate of
    the covariance, which is proportional to its inverse, needs no eigensolver.

    Returns:
        (P, 3, 3) rotations whose first two rows span the plane.
    """
    covariance = (edge_vectors * weights[..., None]).mT @ edge_vectors
    adjugate = torch.linalg.cross(covariance.roll(-1, 1), covariance.roll(-2, 1))
    for _ in range(SQUARING_COUNT):
        adjugate = adjugate / adjugate.norm(dim=(1, 2), keepdim=True).clamp(min=1e-30)
        adjugate = adjugate @ adjugate
    normals = (adjugate @ initial_normals[..., None])[..., 0] + 1e-12 * initial_normals
    normals = normalize(normals, dim=1, eps=1e-30)
    return build_tangent_frames(normals, torch.zeros_like(normals[:, 0]))


def _upload_array(array: Array, device: torch.device) -> Tensor:
    return torch.as_tensor(array).to(device, non_blocking=True)


def build_weighted_patches(
    vertices: Tensor, triangles: Array, levels: Tensor, normals: Tensor, min_areas: Tensor
) -> Patches:
    """Compute the cotangent weights, principal axes and moments of patches.

    The weights are divided by the area, so that the energy is a mean squared strain at any radius or density.

    Args:
        vertices: (P, K, 3) positions.
        triangles: (T, 3) vertex indices.
        levels: (P,) the field's value on each patch.
        normals: (P, 3) approximate unit normals.
        min_areas: Broadcasts to (P, T). A triangle whose area is at most this value has zero weight.
    """
    edge_array, opposite_array = find_opposite_edges(triangles)
    edges = _upload_array(edge_array, vertices.device)
    opposite_edges = _upload_array(opposite_array, vertices.device)
    faces = _upload_array(triangles, vertices.device)

    cotangents, areas = compute_half_cotangents(vertices[:, faces])
    is_valid = areas > min_areas
    weights = vertices.new_zeros(len(vertices), len(edges))
    weights.index_add_(
        1, opposite_edges.flatten(), torch.where(is_valid[..., None], cotangents, 0).flatten(1)
    )
    weights /= 2 * (areas * is_valid).sum(1, keepdim=True).clamp(min=1e-30)

    identity = torch.eye(vertices.shape[1], dtype=vertices.dtype, device=vertices.device)
    incidence = identity[edges[:, 0]] - identity[edges[:, 1]]
    edge_vectors = incidence @ vertices
    axes = compute_principal_axes(edge_vectors, weights, normals)
    moments = (axes[:, :2] @ edge_vectors.mT * weights[:, None]) @ incidence
    return Patches(vertices, levels, axes, weights, moments, faces, incidence, torch.ones_like(levels))


def _project_disks(
    evaluate_with_gradient: ValueAndGradientFunction,
    disks: Tensor,
    levels: Tensor,
    radii: Tensor,
    step_count: int,
) -> Tensor:
    """Project `disks` (P, K, 3) of `radii` (P,) onto their `levels` (P,), on which their centers lie."""
    outer_vertices = disks[:, 1:]
    outer_count = outer_vertices.shape[1]
    projected = project_to_level_sets(
        evaluate_with_gradient,
        outer_vertices.flatten(0, 1),
        levels.repeat_interleave(outer_count),
        step_count,
        radii.repeat_interleave(outer_count),
    )
    return torch.cat([disks[:, :1], projected.view_as(outer_vertices)], 1)


def build_disk_patches(
    evaluate_with_gradient: ValueAndGradientFunction,
    centers: Tensor,
    levels: Tensor,
    normals: Tensor,
    angles: Tensor,
    disk: Disk,
    radius: float | Tensor,
    step_count: int,
    retry_count: int,
) -> Patches:
    """Map `disk` to the tangent plane at each center (Eq. 1), and project it onto the level set (Eq. 2).

    A disk that is too large for the surface (Figure 4) collapses, or has a vertex that is projected far away.
    It is rebuilt at half its radius.

    Args:
        evaluate_with_gradient: Returns the field's values and gradients at points.
        centers: (P, 3) points on the level sets.
        levels: (P,) the field's values at `centers`.
        normals: (P, 3) unit normals at `centers`.
        angles: (P,) the rotation of each disk about its normal, in radians.
        disk: The planar template.
        radius: The initial radius, as a scalar or (P,).
        step_count: The maximum number of Newton steps of a projection.
        retry_count: The maximum number of times that a radius is halved.
    """
    radii = torch.as_tensor(radius).to(centers).expand(len(centers)).clone()
    disk_points = _upload_array(disk.points, centers.device).to(centers.dtype)
    triangles = _upload_array(disk.triangles, centers.device)
    unit_offsets = disk_points @ build_tangent_frames(normals, angles)[:, :2]
    unit_areas = compute_half_cotangents(pad(disk_points, (0, 1))[triangles])[1]
    vertices = torch.empty_like(unit_offsets)
    pending = torch.arange(len(centers), device=centers.device)
    for attempt in range(retry_count + 1):
        scales = radii[pending, None]
        planar = centers[pending, None] + scales[..., None] * unit_offsets[pending]
        projected = _project_disks(evaluate_with_gradient, planar, levels[pending], scales[:, 0], step_count)
        vertices[pending] = projected

        areas = compute_half_cotangents(projected[:, triangles])[1] / scales**2
        valid_fractions = (areas * (areas > MIN_AREA_RATIO * unit_areas)).sum(1) / unit_areas.sum()
        has_distant_vertex = ((projected - planar).norm(dim=2) > MAX_PROJECTION_DISTANCE * scales).any(1)
        pending = pending[has_distant_vertex | (valid_fractions < 2 * MIN_AREA_RATIO)]
        if attempt == retry_count or not len(pending):
            break
        radii[pending] /= 2
    min_areas = (MIN_AREA_RATIO * unit_areas).clamp(min=1e-5) * radii[:, None] ** 2
    return build_weighted_patches(vertices, disk.triangles, levels, normals, min_areas)


def build_triangle_patches(corners: Tensor, levels: Tensor) -> Patches:
    """Build one patch from each triangle of `corners` (P, 3, 3), with the field values `levels` (P,)."""
    first_edges, second_edges = (corners[:, 1:] - corners[:, :1]).unbind(1)
    normals = normalize(torch.linalg.cross(first_edges, second_edges), dim=1, eps=1e-30)
    return build_weighted_patches(corners, np.array([[0, 1, 2]]), levels, normals, corners.new_zeros(1))


def build_point_patches(centers: Tensor, levels: Tensor, normals: Tensor) -> Patches:
    """Build the single-vertex patches for fitting, from `centers` (P, 3), `levels` (P,) and `normals`."""
    axes = build_tangent_frames(normals, torch.zeros_like(levels))
    return Patches(
        vertices=centers[:, None],
        levels=levels,
        axes=axes,
        weights=centers[:, :0],
        moments=axes[:, :2, :0],
        triangles=centers.new_zeros(0, 3, dtype=torch.int64),
        incidence=centers.new_zeros(0, 1),
        stiffness=torch.ones_like(levels),
    )


def compute_mean_edge_length(patches: Patches) -> float:
    """Return the mean length of all edges of `patches`."""
    return float((patches.incidence @ patches.vertices).norm(dim=2).mean())


def compute_off_level_fraction(
    evaluate_with_gradient: ValueAndGradientFunction, patches: Patches, tolerance: float
) -> float:
    """Return the fraction of `patches` vertices beyond `tolerance` from their level set, to first order."""
    values, gradients = evaluate_with_gradient(patches.vertices.flatten(0, 1))
    residuals = (values.view(len(patches.levels), -1) - patches.levels[:, None]).abs().flatten()
    return float((residuals > tolerance * gradients.norm(dim=1)).float().mean())


def compute_level_errors(
    function: TensorFunction, patches: Patches, generator: torch.Generator
) -> tuple[float, float]:
    """Return the mean (Eq. 13) and the maximum (Eq. 9) of |f(p) - l| over the triangles of `patches`.

    f is `function`, l is the patch's level, and p is one uniform random point in each triangle.
    """
    corners = patches.vertices[:, patches.triangles]
    barycentrics = normalize(torch.empty_like(corners[..., 0]).exponential_(generator=generator), p=1, dim=-1)
    points = (barycentrics[..., None] * corners).sum(2)
    areas = compute_half_cotangents(corners)[1]
    with torch.no_grad():
        values = torch.cat([function(chunk) for chunk in points.flatten(0, 1).split(EVALUATION_CHUNK_SIZE)])
    errors = (values.view_as(areas) - patches.levels[:, None]).abs()
    area_fractions = normalize(areas, p=1, dim=1, eps=1e-30)
    return float((errors * area_fractions).sum(1).mean()), float(errors.max())
