"""Validation of a fitted field against its input shape.

The fit learns its sign from winding numbers. These metrics avoid them, so as not to repeat their errors.
"""

from typing import Any

import numpy as np
import torch

from iarap.geometry.arrays import Array, compute_dot_products
from iarap.geometry.bounds import compute_bbox_diagonal, compute_bounds_diagonal
from iarap.geometry.mesh.core import compute_surface_bounds, sample_surface
from iarap.geometry.mesh.decimation import decimate_mesh
from iarap.geometry.mesh.queries import RAY_COUNT, TriangleTree
from iarap.geometry.mesh.repair import NORMAL_OFFSET
from iarap.models.fields.base import Field, NormalizedField
from iarap.models.fields.mesh import ThickenedField
from iarap.models.fields.point_cloud import NEIGHBOR_COUNT, PointCloudField
from iarap.shapes.solids import MAX_FACES, RepairedSolid

VALIDATION_SAMPLE_COUNT = 20_000
# A sample is on an interior face if it is this deep in the fitted solid, and occluded on both sides.
MIN_INTERIOR_DEPTH = 0.001  # in normalized coordinates
MAX_INTERIOR_VISIBILITY = 0.25  # the fraction of its rays that hit no face
MIN_GRADIENT_NORM = 0.1  # the lower bound of the divisor that converts field values to distances
SURFACE_DISTANCE_TOLERANCE = 0.01  # as a fraction of the diagonal
MAX_SURFACE_ERROR_PERCENT = 2.0  # of the surface samples, beyond that tolerance
MAX_SIGN_ERROR_PERCENT = 5.0  # of the volume


def _estimate_point_cloud_signs(cloud: PointCloudField, points: Array) -> Array:
    """Return the signs (N,) of `points` (N, 3) relative to the nearest tangent planes of `cloud`.

    The sign is -1 behind all of those planes, 1 in front of all of them, and 0 otherwise.
    """
    neighbors = cloud.tree.query(points, NEIGHBOR_COUNT, eps=0.02)[1]
    heights = compute_dot_products(points[:, None] - cloud.points[neighbors], cloud.normals[neighbors])
    return np.trunc(np.sign(heights).mean(1))


def _sample_mesh_reference(
    repaired: RepairedSolid, field: Field, points: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Sample validation data from the input mesh of `repaired`, in normalized coordinates.

    Returns:
        Surface samples (S, 3) that should be on the zero set of `field`, and the expected signs (N,) of
        `points` (N, 3), which are 0 where they are unknown.
    """
    mesh = decimate_mesh(repaired.source, MAX_FACES).transform_vertices(
        repaired.normalization.normalize_points
    )
    tree = TriangleTree(mesh)
    samples, normals = sample_surface(tree.mesh, VALIDATION_SAMPLE_COUNT, rng)
    signs = tree.estimate_signs(points, rng)
    values = field.sample(samples)

    # Faces in the interior of the shape are expected to be inside the fitted solid.
    is_exempt = values < -MIN_INTERIOR_DEPTH
    for directions in (normals, -normals):
        indices = np.flatnonzero(is_exempt)
        if len(indices):
            origins = (samples + NORMAL_OFFSET * directions)[indices, None].repeat(RAY_COUNT, 1)
            visibilities = tree.estimate_visibility(origins, directions[indices], rng)
            is_exempt[indices] = visibilities < MAX_INTERIOR_VISIBILITY

    # So are thickened sheets, and the points near them have no reference sign.
    solid = repaired.field
    if isinstance(solid, ThickenedField):
        thickness = 2 * solid.radius
        is_exempt |= (values < 0) & (solid.sheets.find_closest_points(samples)[0] < thickness)
        signs[solid.sheets.find_closest_points(points)[0] < thickness] = 0
    return samples if is_exempt.all() else samples[~is_exempt], signs


def _compute_sign_error_percent(is_inside: Array, expected_signs: Array) -> float:
    """Count the points where `is_inside` (N,) contradicts `expected_signs`, per 100 interior points.

    Points with an expected sign of 0 are not counted as errors.
    """
    is_known = expected_signs != 0
    is_expected_inside = expected_signs < 0
    interior_count = max(np.where(is_known, is_expected_inside, is_inside).sum(), 1)
    error_count = (is_known & (is_expected_inside != is_inside)).sum()
    return float(100 * error_count / interior_count)


def measure_fit_quality(fitted: Field, repaired: RepairedSolid) -> dict[str, Any]:
    """Compare the `fitted` field with the input of `repaired`, on samples that were not used in training.

    Returns:
        `surface_mean` and `surface_max`, the distances from the input surface to the zero set; `wrong_side`,
        the percentage of the volume with the wrong sign; `diagonal`, of the input's bounding box; and
        `warning`, a message or None. Lengths are in input coordinates.
    """
    rng = np.random.default_rng(1)
    field = NormalizedField(fitted, repaired.normalization)
    solid = repaired.field
    lower, upper = solid.bounds()
    points = rng.uniform(lower, upper, (VALIDATION_SAMPLE_COUNT, 3))
    if isinstance(solid, PointCloudField):
        samples = solid.sample_surface(VALIDATION_SAMPLE_COUNT, rng)
        expected_signs = _estimate_point_cloud_signs(solid, points)
    else:
        samples, expected_signs = _sample_mesh_reference(repaired, field, points, rng)

    scale = repaired.normalization.scale
    values, gradients = field.evaluate_with_gradient(torch.from_numpy(samples).float().to(fitted.device))
    distances = values.abs() / gradients.norm(dim=1).clamp(min=MIN_GRADIENT_NORM) * scale
    if len(repaired.source.faces):
        diagonal = compute_bounds_diagonal(compute_surface_bounds(repaired.source))
    else:
        diagonal = compute_bbox_diagonal(samples) * scale
    sign_error_percent = _compute_sign_error_percent(field.sample(points) < 0, expected_signs)
    surface_error_percent = 100 * float((distances > SURFACE_DISTANCE_TOLERANCE * diagonal).float().mean())

    warning = None
    if surface_error_percent > MAX_SURFACE_ERROR_PERCENT or sign_error_percent > MAX_SIGN_ERROR_PERCENT:
        warning = (
            f"The fit is poor: {surface_error_percent:.0f}% of the surface is farther than "
            f"{SURFACE_DISTANCE_TOLERANCE:.0%} of the diagonal from the zero set, and "
            f"{sign_error_percent:.0f}% of the volume has the wrong sign. "
            "Increase steps, or check the input for holes and thin parts."
        )
    return {
        "surface_mean": float(distances.mean()),
        "surface_max": float(distances.max()),
        "wrong_side": sign_error_percent,
        "diagonal": diagonal,
        "warning": warning,
    }
