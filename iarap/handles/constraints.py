"""Handles, and the source and target points that they define on a shape."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import permutations

import numpy as np
from scipy.spatial.transform import Rotation

from iarap.errors import InputError
from iarap.geometry.arrays import Array, compute_norms, subsample_rows
from iarap.geometry.bounds import compute_bounds, has_overlap
from iarap.geometry.mesh.regions import Region, is_in_region
from iarap.geometry.mesh.topology import hash_positions
from iarap.geometry.transforms.rigid import fit_rigid_motion
from iarap.handles.selections import (
    BOUNDARY_TOLERANCE,
    BoneSelection,
    PointSelection,
    SelectedRegion,
    Selection,
    VertexSelection,
    compute_selection_fingerprint,
    evaluate_selection,
    find_bones,
)
from iarap.shapes.base import Shape
from iarap.shapes.types import PointCloudShape

REGION_SAMPLE_COUNT = 8192  # surface samples of a region, in addition to its vertices
MIN_REGION_FACES = 30  # selected points of a cloud that cover fewer faces constrain only themselves
COINCIDENCE_TOLERANCE = 1e-4  # as a fraction of the diagonal
FINGERPRINT_DECIMALS = 9  # of a rotation, because the last digits of a sine differ between machines


@dataclass(frozen=True)
class Handle:
    """A selection with either explicit targets or a rigid motion. With neither, it is pinned.

    Attributes:
        name: Identifies the handle in messages and reports.
        selection: The part of the shape that it constrains.
        rotation_vector: (3,) the axis times the angle in radians, which may exceed pi.
        pivot: (3,) the center of the rotation, or None for the selection's centroid.
        translation: (3,) applied after the rotation.
        targets: (N, 3) one target for each selected point or vertex, instead of the rigid motion.
    """

    name: str
    selection: Selection
    rotation_vector: Array = field(default_factory=lambda: np.zeros(3))
    pivot: Array | None = None
    translation: Array = field(default_factory=lambda: np.zeros(3))
    targets: Array | None = None

    @property
    def rotation(self) -> Array:
        """The rotation matrix (3, 3)."""
        return Rotation.from_rotvec(self.rotation_vector).as_matrix()

    @property
    def exceeds_half_turn(self) -> bool:
        """Whether the norm of `rotation_vector` exceeds pi, so that the targets do not determine it."""
        return bool(compute_norms(self.rotation_vector) > np.pi + 1e-9)

    @property
    def fingerprint(self) -> list[Array]:
        """The rotation, selection, pivot, translation and targets, as machine-independent arrays to hash."""
        arrays = [self.rotation.round(FINGERPRINT_DECIMALS) + 0.0]  # the addition replaces -0.0 with 0.0
        arrays += compute_selection_fingerprint(self.selection)
        for value in (self.pivot, self.translation, self.targets):
            arrays.append(np.asarray(() if value is None else value))
        if self.exceeds_half_turn:
            arrays.append(self.rotation_vector.round(FINGERPRINT_DECIMALS))
        return arrays


@dataclass(frozen=True)
class Constraint:
    """A handle that is bound to a shape: the deformation must map `sources` to `targets`.

    Attributes:
        handle: The selection and its motion.
        sources: (N, 3) the selected points or vertices, followed by samples of the selected surface.
        centroid: (3,) the default pivot.
        explicit_point_count: The number P of sources that are points or vertices.
        indices: (P,) their vertex indices, or None if they are not vertices of the shape's mesh.
        region: The selected part of the mesh, or None if the sources are isolated points.
        faces: (N - P,) the index of the face that each sample lies on.
        welded_indices: (P,) `Shape.welded_indices` at `indices`. Empty for points, a box or a sphere.
    """

    handle: Handle
    sources: Array
    centroid: Array
    explicit_point_count: int
    indices: Array | None = None
    region: SelectedRegion | None = None
    faces: Array = field(default_factory=lambda: np.empty(0, int))
    welded_indices: Array = field(default_factory=lambda: np.zeros(0, int))

    @property
    def pivot(self) -> Array:
        return self.centroid if self.handle.pivot is None else self.handle.pivot

    def transform_points(self, points: Array) -> Array:
        """Apply the handle's rigid motion to `points` (N, 3). The identity leaves them exactly unchanged."""
        displacement_matrix = self.handle.rotation - np.eye(3)
        return (
            points
            + np.einsum("ij,nj->ni", displacement_matrix, points - self.pivot)
            + self.handle.translation
        )

    @cached_property
    def targets(self) -> Array:
        return self.transform_points(self.sources) if self.handle.targets is None else self.handle.targets

    @cached_property
    def is_moving(self) -> bool:
        return self.handle.exceeds_half_turn or bool((self.sources != self.targets).any())

    @property
    def rotation_vector(self) -> Array:
        """The handle's rotation vector (3,), or the best fit to its explicit targets."""
        if self.handle.targets is None:
            return self.handle.rotation_vector
        rotation, _ = fit_rigid_motion(self.sources, self.targets)
        return Rotation.from_matrix(rotation).as_rotvec()

    def subsample_pairs(self, max_count: int) -> tuple[Array, Array]:
        """Return at most `max_count` sources (N, 3), and their targets (N, 3)."""
        return subsample_rows(self.sources, max_count), subsample_rows(self.targets, max_count)


class HandleConflictError(InputError):
    """Two handles, or two points of one handle, assign different targets to the same point."""

    constraint_pair: tuple[Constraint, Constraint]


def _format_point(point: Array) -> str:
    return str([float(f"{coordinate:.6g}") for coordinate in point])


def bind_handle(handle: Handle, shape: Shape) -> Constraint:
    """Evaluate the selection of `handle` on `shape`. Raise InputError if it is empty or invalid."""
    selection = handle.selection
    if isinstance(selection, PointSelection):
        return Constraint(handle, selection.points, selection.points.mean(0), len(selection.points))

    region = evaluate_selection(selection, shape)
    samples = np.empty((0, 3))
    sample_faces = np.empty(0, int)
    centroid = None
    if not isinstance(selection, VertexSelection):
        indices = np.flatnonzero(region.vertex_mask)
        samples, sample_faces, centroid = region.sample_points(REGION_SAMPLE_COUNT)
    elif isinstance(shape, PointCloudShape):
        # The indices refer to the cloud's points, which constrain the reconstructed surface around them.
        points = shape.points[selection.indices]
        centroid = points.mean(0)
        if handle.targets is not None or len(region.face_indices) < MIN_REGION_FACES:
            return Constraint(handle, points, centroid, len(points))
        indices = np.flatnonzero(region.vertex_mask)
    else:
        indices = selection.indices
    if not (len(indices) or len(samples)):
        low, high = shape.bounds
        raise InputError(
            "the selection is empty. Move or enlarge it: "
            f"the shape spans {_format_point(low)} to {_format_point(high)}"
        )

    sources = np.vstack([shape.mesh.vertices[indices], samples])
    if isinstance(selection, BoneSelection):  # a bone rotates about its joint
        armature, bones = find_bones(shape, selection.name)
        centroid = armature.heads[bones[0]]
    elif centroid is None:
        centroid = sources.mean(0)
    welded_indices = indices[:0] if isinstance(selection, Region) else shape.welded_indices[indices]
    return Constraint(handle, sources, centroid, len(indices), indices, region, sample_faces, welded_indices)


def _build_conflict_error(first: Constraint, second: Constraint, point: Array) -> HandleConflictError:
    if first is second:
        subject = f"handle {first.handle.name!r} moves"
    else:
        subject = f"handles {first.handle.name!r} and {second.handle.name!r} move"
    error = HandleConflictError(
        f"{subject} the point {_format_point(point)} to different targets. Select each point only once"
    )
    error.constraint_pair = (first, second)
    return error


def _pad_welded_indices(constraint: Constraint) -> Array:
    """Return the welded vertex index (N,) of each source of `constraint`, or -1 if it is not a vertex."""
    pad_count = len(constraint.sources) - len(constraint.welded_indices)
    return np.pad(constraint.welded_indices, (0, pad_count), constant_values=-1)


def _check_coincident_sources(constraints: list[Constraint], tolerance: float) -> None:
    """Raise HandleConflictError if coincident sources have targets more than `tolerance` apart."""
    if not constraints:
        return
    sources = np.vstack([constraint.sources for constraint in constraints])
    targets = np.vstack([constraint.targets for constraint in constraints])
    _, unique_rows, inverse = np.unique(hash_positions(sources), return_index=True, return_inverse=True)
    first_rows = unique_rows[inverse]  # for each source, the first one at its position
    is_conflict = compute_norms(targets - targets[first_rows]) > tolerance

    # Distinct vertices, which belong to two components that only touch, may move apart.
    vertex_indices = np.concatenate([_pad_welded_indices(constraint) for constraint in constraints])
    is_same_vertex = vertex_indices == vertex_indices[first_rows]
    is_conflict &= is_same_vertex | (np.minimum(vertex_indices, vertex_indices[first_rows]) < 0)
    if is_conflict.any():
        row = is_conflict.argmax()
        source_counts = [len(constraint.sources) for constraint in constraints]
        constraint_indices = np.repeat(np.arange(len(constraints)), source_counts)
        first, second = constraint_indices[[first_rows[row], row]]
        raise _build_conflict_error(constraints[first], constraints[second], sources[row])


def _check_overlapping_regions(constraints: list[Constraint], tolerance: float, margin: float) -> None:
    """Raise HandleConflictError if a box or a sphere among `constraints` conflicts with another handle.

    A conflict is a source within the region, padded by `margin`, that the region's motion maps to more than
    `tolerance` from its target.
    """
    source_bounds = [compute_bounds(constraint.sources) for constraint in constraints]
    for first_index, second_index in permutations(range(len(constraints)), 2):
        first = constraints[first_index]
        second = constraints[second_index]
        region = first.handle.selection
        if isinstance(region, Region) and has_overlap(region.bounds, source_bounds[second_index]):
            is_inside = is_in_region(region, second.sources, margin)
            points = second.sources[is_inside]
            is_conflict = (
                compute_norms(first.transform_points(points) - second.targets[is_inside]) > tolerance
            )
            if is_conflict.any():
                raise _build_conflict_error(first, second, points[is_conflict.argmax()])


def check_handle_conflicts(constraints: list[Constraint], diagonal: float) -> None:
    """Raise HandleConflictError if `constraints` assign different targets to one point.

    The tolerances are relative to `diagonal`, that of the shape's bounding box.
    """
    tolerance = COINCIDENCE_TOLERANCE * diagonal
    non_regions = [
        constraint for constraint in constraints if not isinstance(constraint.handle.selection, Region)
    ]
    _check_coincident_sources(non_regions, tolerance)
    _check_overlapping_regions(constraints, tolerance, BOUNDARY_TOLERANCE * diagonal)


def bind_handles(handles: Sequence[Handle], shape: Shape, source_name: str = "") -> list[Constraint]:
    """Bind `handles` to `shape` and check them for conflicts. Error messages begin with `source_name`."""
    shape.require_surface()
    constraints = []
    for handle in handles:
        try:
            constraints.append(bind_handle(handle, shape))
        except InputError as error:
            raise InputError(f"{source_name}: handle {handle.name!r}: {error}.") from None
    try:
        check_handle_conflicts(constraints, shape.diagonal)
    except InputError as error:
        raise InputError(f"{source_name}: {error}.") from None
    return constraints
