"""Hints on how a shape bends: its joints, and the stiffness of its parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from iarap.errors import InputError
from iarap.geometry.arrays import Array, compute_norms, normalize_rows
from iarap.geometry.mesh.queries import TriangleTree
from iarap.handles.selections import (
    SelectedRegion,
    Selection,
    compute_selection_fingerprint,
    evaluate_selection,
)
from iarap.shapes.base import Shape

RIGID_STIFFNESS_FACTOR = 1e4  # the value of `times: rigid`; all factors are clipped to it and to its inverse
JOINT_BLEND_RANGE = (0.9, 1.1)  # in radii of a joint: where its weight falls from 1 to 0

# The estimate of a joint's radius. Lengths are in normalized coordinates.
RADIUS_RAY_COUNT = 200
RAY_OFFSET = 1e-4  # keeps a ray that starts on the surface from hitting it immediately
MIN_HIT_FRACTION = 0.25
RADIUS_MARGIN_FACTOR = 1.2
DEFAULT_JOINT_RADIUS = 0.08  # if too few rays hit


@dataclass(frozen=True)
class JointHint:
    """A joint that the user has marked, in input coordinates."""

    center: Array  # (3,)
    radius: float | None = None  # None: estimated from the limb's thickness
    name: str = ""
    bend_direction: Array | None = None  # (3,) the direction that the joint moves when its limb folds


@dataclass(frozen=True)
class StiffnessHint:
    """A `factor` that multiplies the stiffness of `selection`."""

    selection: Selection
    factor: float  # infinite if rigid
    name: str = ""


class Hints(NamedTuple):
    """Joints and stiffness hints that are bound to a shape. The tuple is falsy if it holds no hint.

    Attributes:
        joint_centers: (J, 3) in input coordinates.
        joint_radii: (J,) in input coordinates.
        stiffness: Regions with their factors. Where two overlap, the later one applies.
        bend_directions: (J, 3) unit vectors, or zero for a joint without one.
    """

    joint_centers: Array = np.empty((0, 3))
    joint_radii: Array = np.empty(0)
    stiffness: Sequence[tuple[SelectedRegion, float]] = ()
    bend_directions: Array = np.empty((0, 3))

    def __bool__(self) -> bool:
        return bool(len(self.joint_radii) or self.stiffness)

    def compute_stiffness_factors(self, vertex_indices: Array, points: Array, face_indices: Array) -> Array:
        """Return the factors (N + M,) at `vertex_indices` (N,), then at `points` (M, 3) on `face_indices`."""
        factors = np.ones(len(vertex_indices) + len(points))
        for region, factor in self.stiffness:
            masks = [region.vertex_mask[vertex_indices], region.contains_points(points, face_indices)]
            factors[np.concatenate(masks)] = factor
        return factors

    def compute_joint_weights(self, points: Array) -> Array:
        """Return weights (N,) of `points` (N, 3), from 1 inside a joint's sphere to 0 outside all spheres."""
        relative_distances = np.full(len(points), np.inf)
        for center, radius in zip(self.joint_centers, self.joint_radii, strict=True):
            relative_distances = np.minimum(relative_distances, compute_norms(points - center) / radius)
        return np.interp(relative_distances, JOINT_BLEND_RANGE, [1, 0])


def compute_hints_fingerprint(joints: Sequence[JointHint], stiffness: Sequence[StiffnessHint]) -> list[Array]:
    """Return the parameters of the `joints` and `stiffness` hints as arrays to hash."""
    arrays = []
    for joint in joints:
        bend_direction = [] if joint.bend_direction is None else joint.bend_direction
        arrays.append(np.r_[joint.center, joint.radius or 0, bend_direction])
    for hint in stiffness:
        arrays += compute_selection_fingerprint(hint.selection)
        arrays.append(np.array(hint.factor))
    return arrays


def _estimate_joint_radii(shape: Shape, centers: Array) -> Array:
    """Return radii (J,) that enclose the limb at `centers` (J, 3), from the median length of random rays."""
    directions = normalize_rows(np.random.default_rng(0).normal(size=(RADIUS_RAY_COUNT, 3)))
    directions = np.tile(directions, (len(centers), 1))
    origins = (
        shape.normalization.normalize_points(centers).repeat(RADIUS_RAY_COUNT, 0) + RAY_OFFSET * directions
    )
    hit_faces, distances = TriangleTree(shape.proxy).cast_rays(origins, directions)
    is_hit = hit_faces.reshape(-1, RADIUS_RAY_COUNT) >= 0
    distances = distances.reshape(-1, RADIUS_RAY_COUNT)
    radii = np.full(len(centers), DEFAULT_JOINT_RADIUS)
    for index in np.flatnonzero(is_hit.mean(1) > MIN_HIT_FRACTION):
        radii[index] = RADIUS_MARGIN_FACTOR * np.median(distances[index, is_hit[index]])
    return shape.normalization.scale * radii


def _bind_stiffness_hint(hint: StiffnessHint, shape: Shape) -> tuple[SelectedRegion, float]:
    region = evaluate_selection(hint.selection, shape)
    if not (region.vertex_mask.any() or any(len(submesh.faces) for submesh in region.submeshes)):
        raise InputError("the selection is empty. Move or enlarge it")
    return region, float(np.clip(hint.factor, 1 / RIGID_STIFFNESS_FACTOR, RIGID_STIFFNESS_FACTOR))


def bind_hints(
    joints: Sequence[JointHint], stiffness: Sequence[StiffnessHint], shape: Shape, source_name: str
) -> Hints:
    """Evaluate `joints` and `stiffness` on `shape`. Error messages begin with `source_name`."""
    centers = np.array([joint.center for joint in joints]).reshape(-1, 3)
    radii = np.array([joint.radius or 0.0 for joint in joints])
    is_missing = radii == 0
    if is_missing.any():
        radii[is_missing] = _estimate_joint_radii(shape, centers[is_missing])

    bend_directions = np.zeros((len(joints), 3))
    for index, joint in enumerate(joints):
        if compute_norms(joint.center - joint.center.clip(*shape.bounds)) > radii[index]:
            raise InputError(
                f"{source_name}: joint {joint.name!r} lies outside the shape's bounding box, with center "
                f"{joint.center.tolist()}. Give a center inside a limb."
            )
        if joint.bend_direction is not None:
            bend_directions[index] = normalize_rows(joint.bend_direction)

    stiffness_regions = []
    for hint in stiffness:
        try:
            stiffness_regions.append(_bind_stiffness_hint(hint, shape))
        except InputError as error:
            raise InputError(f"{source_name}: stiffness {hint.name!r}: {error}.") from None
    return Hints(centers, radii, stiffness_regions, bend_directions)
