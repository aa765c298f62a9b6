"""The distance between the output surface and each handle's targets, and the tolerance for it."""

import math
from typing import NamedTuple

import numpy as np

from iarap.geometry.arrays import Array, compute_norms
from iarap.geometry.bounds import compute_bbox_diagonal
from iarap.geometry.mesh.core import Mesh, compute_max_edge_lengths
from iarap.geometry.mesh.queries import find_nearest_faces, transfer_points
from iarap.handles.constraints import COINCIDENCE_TOLERANCE, Constraint
from iarap.models.maps.deformation import Deformation
from iarap.shapes.base import Shape
from iarap.shapes.types import MeshShape

# A point moves with a face if it is within this fraction of the diagonal, and within the face's longest edge.
MAX_SURFACE_DISTANCE = 0.002
# A handle's tolerance is the largest of three fractions:
MOTION_TOLERANCE = 0.1  # of its motion
LARGEST_MOTION_TOLERANCE = 0.02  # of the largest motion of any handle
HANDLE_SIZE_TOLERANCE = 0.01  # of its bounding box diagonal
VISIBLE_ERROR_FRACTION = 0.25  # an error above this fraction of a motion is clearly visible
MAX_DIAGONAL_TOLERANCE = 0.01  # of the shape's diagonal: the limit for vertices and points, at any motion
MAX_SUBDIVISIONS = 6


class HandleResidual(NamedTuple):
    """The error of one handle, in input coordinates."""

    name: str
    errors: Array  # (N,) the distance of each posed source from its target
    distance: float  # the error that is compared with `tolerance`
    tolerance: float
    required_subdivisions: int = 0  # nonzero if the mesh's faces are too large to follow the handle

    @property
    def is_unmet(self) -> bool:
        return not self.distance <= self.tolerance  # also true for NaN


def compute_handle_tolerance(
    motion: float, largest_motion: float, handle_diagonal: float, shape_diagonal: float
) -> float:
    """Return the largest acceptable error of a handle.

    Args:
        motion: The largest displacement of the handle's points.
        largest_motion: The largest `motion` of all handles.
        handle_diagonal: The bounding box diagonal of the handle.
        shape_diagonal: The bounding box diagonal of the shape.
    """
    tolerance = max(
        MOTION_TOLERANCE * motion,
        LARGEST_MOTION_TOLERANCE * largest_motion,
        min(HANDLE_SIZE_TOLERANCE * handle_diagonal, VISIBLE_ERROR_FRACTION * largest_motion),
    )
    min_tolerance = COINCIDENCE_TOLERANCE * shape_diagonal
    max_tolerance = MAX_DIAGONAL_TOLERANCE * shape_diagonal
    return float(np.clip(tolerance, min_tolerance, max_tolerance))


def _compute_handle_motion(constraint: Constraint, handle_diagonal: float) -> float:
    """Return the largest motion in `constraint`, at least `handle_diagonal` if it rotates beyond pi."""
    motion = float(compute_norms(constraint.targets - constraint.sources).max())
    return max(motion, handle_diagonal) if constraint.handle.exceeds_half_turn else motion


def _find_source_faces(shape: Shape, constraints: list[Constraint]) -> list[Array]:
    """Return for each of `constraints` the index (N,) of the face of `shape` that each source moves with.

    It is -1 for sources that are vertices, and for those that are not on the mesh.
    """
    source_faces = [np.full(len(constraint.sources), -1) for constraint in constraints]
    if not isinstance(shape, MeshShape):  # the output is the exact image under the map
        return source_faces
    for constraint, face_indices in zip(constraints, source_faces, strict=True):
        face_indices[constraint.explicit_point_count :] = constraint.faces

    point_handles = [index for index, constraint in enumerate(constraints) if constraint.indices is None]
    if not point_handles:
        return source_faces
    mesh = shape.mesh
    point_sets = [constraints[index].sources for index in point_handles]
    nearest, distances = find_nearest_faces(
        mesh, np.vstack(point_sets), MAX_SURFACE_DISTANCE * shape.diagonal
    )
    nearest[distances > compute_max_edge_lengths(Mesh(mesh.vertices, mesh.faces[nearest]))] = -1
    split_indices = np.cumsum([len(points) for points in point_sets])[:-1]
    for index, face_indices in zip(point_handles, np.split(nearest, split_indices), strict=True):
        source_faces[index] = face_indices
    return source_faces


def _compute_posed_sources(
    shape: Shape, constraint: Constraint, face_indices: Array, deformation: Deformation, mapped: Array
) -> Array:
    """Return the positions (N, 3) of the constraint's sources in the output.

    Vertices are read from `mapped` (V, 3), points on `face_indices` (N,) move with their faces, and all other
    points follow `deformation`.
    """
    sources = constraint.sources
    posed = np.empty_like(sources)
    is_on_face = face_indices >= 0
    is_off_mesh = ~is_on_face
    if constraint.indices is not None:
        posed[: constraint.explicit_point_count] = mapped[constraint.indices]
        is_off_mesh[: constraint.explicit_point_count] = False
    if is_off_mesh.any():
        posed[is_off_mesh] = deformation.apply_to(sources[is_off_mesh])
    corners = shape.mesh.faces[face_indices[is_on_face]]
    posed[is_on_face] = transfer_points(sources[is_on_face], shape.mesh.vertices[corners], mapped[corners])
    return posed


def _count_required_subdivisions(mesh: Mesh, face_index: int, max_length: float) -> int:
    """Return the number of subdivisions that shorten the edges of face `face_index` to `max_length`."""
    longest_edge = compute_max_edge_lengths(Mesh(mesh.vertices, mesh.faces[[face_index]]))[0]
    return int(np.clip(math.ceil(math.log2(longest_edge / max_length)), 1, MAX_SUBDIVISIONS))


def _compute_error_threshold(motion: float, largest_motion: float) -> float:
    """Return the threshold on a region's error between vertices, from its `motion` and `largest_motion`."""
    reference_motion = max(motion, largest_motion / 2) if motion else largest_motion
    return VISIBLE_ERROR_FRACTION * reference_motion


def compute_handle_residuals(
    shape: Shape, constraints: list[Constraint], deformation: Deformation, mapped: Array
) -> list[HandleResidual]:
    """Return the residual of each of `constraints`. `mapped` (V, 3) are the posed vertices of `shape`."""
    diagonals = [compute_bbox_diagonal(constraint.sources) for constraint in constraints]
    motions = list(map(_compute_handle_motion, constraints, diagonals, strict=True))
    largest_motion = max(motions)

    def compute_residual(
        constraint: Constraint, face_indices: Array, handle_diagonal: float, motion: float
    ) -> HandleResidual:
        posed = _compute_posed_sources(shape, constraint, face_indices, deformation, mapped)
        errors = compute_norms(posed - constraint.targets)
        worst_index = int(errors.argmax())
        worst_face = face_indices[worst_index]
        tolerance = compute_handle_tolerance(motion, largest_motion, handle_diagonal, shape.diagonal)
        residual = HandleResidual(constraint.handle.name, errors, float(errors[worst_index]), tolerance)
        if not residual.is_unmet or worst_face < 0:
            return residual

        subdivision_count = 0
        if constraint.indices is None:
            # If the map takes the point to its target, the mesh's resolution causes the error.
            image = deformation.apply_to(constraint.sources[[worst_index]])
            if compute_norms(image - constraint.targets[worst_index])[0] <= tolerance:
                subdivision_count = _count_required_subdivisions(shape.mesh, worst_face, 2 * tolerance)
        elif (errors[: constraint.explicit_point_count] <= tolerance).all():
            # The region exceeds its tolerance only between vertices.
            subdivision_count = _count_required_subdivisions(shape.mesh, worst_face, handle_diagonal / 2)
            if constraint.explicit_point_count:
                tolerance = max(tolerance, _compute_error_threshold(motion, largest_motion))
        return residual._replace(tolerance=tolerance, required_subdivisions=subdivision_count)

    source_faces = _find_source_faces(shape, constraints)
    return list(map(compute_residual, constraints, source_faces, diagonals, motions, strict=True))


def compute_handle_errors(posed: Array, targets: Array) -> dict[str, float]:
    """Return the mean and the maximum distance of `posed` handle points from their `targets` (N, 3)."""
    distances = compute_norms(posed - targets)
    return {"handle_mean": float(distances.mean()), "handle_max": float(distances.max())}
