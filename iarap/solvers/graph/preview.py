"""Fast approximations of a pose, from the skeleton alone, for use while a handle is dragged."""

from collections.abc import Sequence
from copy import copy
from typing import TYPE_CHECKING

import numpy as np
from scipy.sparse import vstack
from scipy.spatial.transform import Rotation

from iarap.geometry.arrays import Array, iterate_chunks
from iarap.solvers.graph.deformation_graph import blend_displacements
from iarap.solvers.graph.kinematics import InverseKinematics, Pins, compute_bone_transforms
from iarap.solvers.graph.precomputation import Precomputation
from iarap.solvers.graph.rig import skin_points

if TYPE_CHECKING:
    from iarap.handles.constraints import Constraint

UPDATE_ITERATIONS = 4
INITIAL_ITERATIONS = 30


class SkinnedPoints:
    """Points near the surface, deformed by graph nodes that are skinned to the skeleton."""

    def __init__(self, data: Precomputation, points: Array, vertex_indices: Array) -> None:
        """Bind each of `points` (N, 3), in input coordinates, to its vertex in `vertex_indices` (N,)."""
        self.data = data
        clusters = data.vertex_clusters[vertex_indices]
        canonical = data.frame.canonicalize_points(points) * (clusters >= 0)[:, None]
        parts = zip(iterate_chunks(canonical), iterate_chunks(clusters), strict=True)
        self.weights = vstack([data.graph.compute_weights(*part) for part in parts], "csr").astype(np.float32)
        self.weights.data *= (clusters >= 0).repeat(np.diff(self.weights.indptr))
        self.points = canonical.astype(np.float32)
        self.node_weights = data.rig.weights[data.graph.node_clusters]

    def replace_precomputation(self, data: Precomputation) -> SkinnedPoints:
        """Return a shallow copy that uses `data`, which must have the same rig and graph."""
        points = copy(self)
        points.data = data
        return points

    def compute_displacements(self, pose: Array) -> Array:
        """Return the displacements (N, 3), in input coordinates, for the skeleton's `pose` (B, 6)."""
        graph = self.data.graph
        transforms = compute_bone_transforms(self.data.rig.skeleton, pose)
        coefficients = graph.compute_coefficients(*skin_points(transforms, self.node_weights, graph.centers))
        matrices = graph.compute_node_matrices(coefficients) @ (self.data.frame.scale * self.data.frame.axes)
        return blend_displacements(self.weights, matrices.astype(np.float32), self.points)


def update_pose(data: Precomputation, pose: Array, constraints: Sequence[Constraint]) -> Array:
    """Return the skeleton's pose (B, 6) for `constraints`, warm-started from `pose` (B, 6)."""
    targets = data.points.compute_targets(constraints, data.frame)
    return data.kinematics.refine_pose(pose, targets[data.pin_indices], UPDATE_ITERATIONS)


class HandleRotationEstimator:
    """Estimates by inverse kinematics the rotation of a handle whose pivot position alone is constrained."""

    def __init__(
        self, data: Precomputation, constraints: Sequence[Constraint], index: int, pose: Array
    ) -> None:
        """Start from `pose` (B, 6), solved for `constraints`. The handle at `index` must have pins."""
        self.data = data
        pins = data.kinematics.pins
        is_other = pins.handle_indices != index
        self.bone = int(pins.bones[~is_other].min())
        pivot = constraints[index].pivot[None]
        reduced = Pins(
            np.append(self.bone, pins.bones[is_other]),
            np.vstack([data.frame.canonicalize_points(pivot), pins.positions[is_other]]),
            np.append(index, pins.handle_indices[is_other]),
            pins.is_rigid,
        )
        self.kinematics = InverseKinematics(data.kinematics.skeleton, reduced, data.settings)
        targets = data.points.compute_targets(constraints, data.frame)[data.pin_indices]
        self.targets = np.vstack(
            [data.frame.canonicalize_points(constraints[index].transform_points(pivot)), targets[is_other]]
        )
        self.pose = self.kinematics.refine_pose(pose, self.targets, INITIAL_ITERATIONS)
        self.initial_rotation = self._compute_bone_rotation()

    def _compute_bone_rotation(self) -> Array:
        return compute_bone_transforms(self.kinematics.skeleton, self.pose)[self.bone, :3, :3]

    def update_rotation(self, translation: Array) -> Array:
        """Return the handle's rotation vector (3,) from the initial pose, for a pivot `translation` (3,)."""
        frame = self.data.frame
        targets = self.targets.copy()
        targets[0] += frame.axes @ translation / frame.scale
        self.pose = self.kinematics.refine_pose(self.pose, targets, 2 * UPDATE_ITERATIONS)
        rotation = self._compute_bone_rotation() @ self.initial_rotation.T
        return Rotation.from_matrix(rotation).as_rotvec() @ frame.axes
