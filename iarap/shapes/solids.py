"""Conversion of a defective mesh or point cloud to a solid, represented by a signed distance field."""

from typing import NamedTuple

import numpy as np

from iarap.errors import InputError
from iarap.geometry.arrays import Array, normalize_rows
from iarap.geometry.bounds import Normalization, compute_bounds_diagonal
from iarap.geometry.mesh.core import (
    EMPTY_FACES,
    Mesh,
    compute_face_areas,
    compute_surface_bounds,
    sample_surface,
)
from iarap.geometry.mesh.decimation import decimate_mesh
from iarap.geometry.mesh.repair import (
    classify_double_sided_faces,
    mask_dangling_faces,
    mask_sheet_faces,
    orient_faces,
    remove_duplicate_faces,
)
from iarap.geometry.mesh.topology import find_first_coincident_points, is_closed, weld_vertices
from iarap.geometry.point_cloud.normals import estimate_missing_normals, orient_normals
from iarap.geometry.point_cloud.outliers import find_outliers
from iarap.models.fields.mesh import MeshField, ThickenedField
from iarap.models.fields.point_cloud import NEIGHBOR_COUNT, PointCloudField

SolidField = MeshField | PointCloudField | ThickenedField

MAX_FACES = 1_500_000  # finer than any network here resolves
MIN_POINTS = 4 * NEIGHBOR_COUNT
SHEET_THICKNESS = 0.01  # as a fraction of the diagonal: the least that a fit and a morph's grid resolve

# A surface encloses a volume if enough of its samples have a high winding number on one side.
MIN_INTERIOR_WINDING_NUMBER = 0.75
MIN_ENCLOSING_FRACTION = 0.4
MESH_SAMPLE_COUNT = 1000
MESH_SAMPLE_OFFSET = 0.002  # from the surface, in normalized coordinates
POINT_CLOUD_SAMPLE_COUNT = 2000

MAX_MISORIENTED_FRACTION = 0.002  # of the normals; with more, they are reoriented
MAX_REORIENTED_RATIO = 0.6  # reoriented normals are kept if they reduce that fraction by this factor


class RepairedSolid(NamedTuple):
    """The interior of a shape, as a signed distance field."""

    field: SolidField  # in normalized coordinates
    normalization: Normalization
    source: Mesh  # in input coordinates: the mesh, or the points without outliers
    repair_notes: list[str]  # notes on what was changed to obtain the field


def _has_interior(winding_numbers: Array) -> bool:
    """Return whether a surface encloses a volume, given `winding_numbers` (2, N) on both of its sides."""
    return bool(np.mean(winding_numbers.max(0) > MIN_INTERIOR_WINDING_NUMBER) >= MIN_ENCLOSING_FRACTION)


def _sample_mesh_winding_numbers(field: MeshField) -> Array:
    """Return the winding numbers (2, N) in front of and behind random points on the mesh of `field`."""
    points, normals = sample_surface(field.mesh, MESH_SAMPLE_COUNT, np.random.default_rng(0))
    offsets = MESH_SAMPLE_OFFSET * normals
    return np.stack(
        [field.compute_winding_numbers(points + offsets), field.compute_winding_numbers(points - offsets)]
    )


def _split_solid_and_sheet_faces(mesh: Mesh) -> tuple[Array, Array]:
    """Return the distinct faces of a welded `mesh` that bound the solid (W, 3) and that form sheets (S, 3).

    A sheet is a part of the surface that has the exterior on both sides.
    """
    faces = remove_duplicate_faces(mesh.faces)
    is_solid, is_sheet = classify_double_sided_faces(Mesh(mesh.vertices, faces))
    solid_faces = faces[is_solid]
    sheet_faces = faces[is_sheet]
    if not len(solid_faces) or is_closed(Mesh(mesh.vertices, solid_faces)):
        return solid_faces, sheet_faces
    oriented = orient_faces(Mesh(mesh.vertices, solid_faces))
    is_open_sheet = mask_sheet_faces(oriented)
    sheet_faces = np.vstack([sheet_faces, solid_faces[is_open_sheet]])
    solid_faces = oriented.faces[~is_open_sheet]
    if len(solid_faces):
        is_dangling = mask_dangling_faces(Mesh(mesh.vertices, solid_faces))
        sheet_faces = np.vstack([sheet_faces, solid_faces[is_dangling]])
    return solid_faces, sheet_faces


def _build_open_surface_error(name: str) -> InputError:
    return InputError(f"{name}: is an open surface with no inside. Close it, or thicken it.")


def _build_mesh_field(name: str, mesh: Mesh, notes: list[str]) -> MeshField | ThickenedField:
    """Return the field of a normalized `mesh`, and append a note on each repair to `notes`."""
    welded = weld_vertices(Mesh(mesh.vertices, mesh.faces.astype(np.int64)))
    if not len(welded.faces):
        raise _build_open_surface_error(name)
    solid_faces, sheet_faces = _split_solid_and_sheet_faces(welded)
    boundary = Mesh(welded.vertices, solid_faces)
    if not (len(solid_faces) and compute_face_areas(boundary).any()):
        raise _build_open_surface_error(name)
    field = MeshField(mesh if len(solid_faces) == len(welded.faces) else boundary)
    if not _has_interior(_sample_mesh_winding_numbers(field)):
        raise _build_open_surface_error(name)

    if len(solid_faces) + len(sheet_faces) < len(welded.faces):
        notes.append(f"{name} has coincident faces. Only those on the exterior are used, each once.")
    if not len(sheet_faces):
        return field
    notes.append(
        f"{name} has sheets that enclose no volume. "
        f"They get a thickness of {SHEET_THICKNESS:.0%} of the diagonal."
    )
    radius = SHEET_THICKNESS / 2 * compute_bounds_diagonal(compute_surface_bounds(mesh))
    return ThickenedField(field, Mesh(welded.vertices, sheet_faces), radius)


def build_mesh_solid(name: str, mesh: Mesh, normalization: Normalization) -> RepairedSolid:
    """Return the interior of `mesh` under `normalization`. Notes and error messages begin with `name`."""
    notes: list[str] = []
    normalized = decimate_mesh(mesh, MAX_FACES).transform_vertices(normalization.normalize_points)
    field = _build_mesh_field(name, normalized, notes)
    return RepairedSolid(field, normalization, mesh, notes)


def _sample_cloud_winding_numbers(field: PointCloudField) -> Array:
    """Return the winding numbers (2, N) in front of and behind random points of the cloud of `field`."""
    indices = np.random.default_rng(0).integers(len(field.points), size=POINT_CLOUD_SAMPLE_COUNT)
    points = field.points[indices]
    offsets = np.sqrt(np.median(field.areas)) * field.normals[indices]
    return np.stack(
        [field.compute_winding_numbers(points + offsets), field.compute_winding_numbers(points - offsets)]
    )


def _compute_misoriented_fraction(field: PointCloudField) -> float:
    """Return the fraction of the normals of `field` that do not point from the interior to the exterior."""
    front, back = _sample_cloud_winding_numbers(field)
    return float(np.mean((np.abs(front) > 0.5) | (back < 0.5)))


def _reorient_field(field: PointCloudField) -> PointCloudField | None:
    """Return `field` with consistently oriented normals, or None if that would not improve it."""
    misoriented_fraction = _compute_misoriented_fraction(field)
    if misoriented_fraction <= MAX_MISORIENTED_FRACTION:
        return None
    reoriented = PointCloudField(field.points, orient_normals(field.points, field.normals, field.areas))
    if _compute_misoriented_fraction(reoriented) < MAX_REORIENTED_RATIO * misoriented_fraction:
        return reoriented
    return None if _has_interior(_sample_cloud_winding_numbers(field)) else reoriented


def _build_point_cloud_field(
    name: str, points: Array, normals: Array | None, notes: list[str]
) -> PointCloudField:
    """Return the field of normalized `points` (N, 3), and append a note on each repair to `notes`.

    Zero or non-finite rows of `normals` (N, 3) are estimated. If `normals` is None, all are estimated.
    """
    normals = np.zeros_like(points) if normals is None else normals.astype(np.float64)
    normals = normalize_rows(np.where(np.isfinite(normals).all(1, keepdims=True), normals, 0))
    is_distinct = find_first_coincident_points(points) == np.arange(len(points))
    points = points[is_distinct]
    normals = normals[is_distinct]
    if len(points) < MIN_POINTS:
        raise InputError(
            f"{name}: has too few points to define a surface. "
            f"Expected at least {MIN_POINTS} distinct points, got {len(points)}."
        )
    missing_count = int((~normals.any(1)).sum())
    if missing_count:
        normals = estimate_missing_normals(points, normals)
        notes.append(f"{name} has no normal at {missing_count:,} of its points, so those were estimated.")

    field = PointCloudField(points, normals)
    reoriented = _reorient_field(field)
    if reoriented is not None:
        field = reoriented
        if missing_count < len(points):
            notes.append(f"{name} has inconsistently oriented normals, so they were oriented outward.")
    if not _has_interior(_sample_cloud_winding_numbers(field)):
        raise InputError(
            f"{name}: its points are an open surface with no inside, or too sparse to enclose a volume. "
            "Give points from all sides of the shape, or a mesh."
        )
    return field


def build_point_cloud_solid(name: str, points: Array, normals: Array | None) -> RepairedSolid:
    """Return the interior of a point cloud without its outliers.

    Args:
        name: The prefix of notes and error messages.
        points: (N, 3) in input coordinates.
        normals: (N, 3), or None. Missing ones are estimated.
    """
    notes = []
    is_outlier = find_outliers(points)
    if is_outlier.any():
        points = points[~is_outlier]
        normals = None if normals is None else normals[~is_outlier]
        notes.append(f"{name} has outliers at {is_outlier.sum():,} of its points, so those were ignored.")
    normalization = Normalization.from_samples(points)
    field = _build_point_cloud_field(name, normalization.normalize_points(points), normals, notes)
    return RepairedSolid(field, normalization, Mesh(points, EMPTY_FACES), notes)
