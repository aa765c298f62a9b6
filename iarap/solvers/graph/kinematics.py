"""Forward and inverse kinematics of a skeleton.

Inverse kinematics finds the pose that satisfies the handles with the minimum joint energy, a prior on the
rotation and the translation of each joint.
"""

from typing import NamedTuple

import numpy as np

from iarap.geometry.arrays import Array, compute_dot_products, compute_norms, segment_mean
from iarap.solvers.graph.settings import GraphSettings
from iarap.solvers.graph.skeleton import Skeleton

# The joint energy
BASE_STIFFNESS = 1e-6  # only decides what nothing constrains, such as the rotation about a single point
MIN_TRANSLATION_STIFFNESS = 0.25
FRICTION_SMOOTHING = 0.01  # radians
INITIAL_FLEXION = 0.4  # radians
MAJOR_LIMB_LENGTHS = (0.45, 0.65)  # of the longest limb: where a limb starts to count, and counts fully

# The solver
PIN_WEIGHT = 1e5
DAMPING = 1e-5
MAX_STEP = 0.5  # radians
CONVERGED_STEP = 2e-3  # radians
MIN_STAGE_COUNT = 8
MAX_STAGE_COUNT = 100
MAX_STAGE_ROTATION = 0.4  # radians
STAGE_ITERATIONS = 3
FINAL_ITERATIONS = 30


def build_skew_matrices(vectors: Array) -> Array:
    """Return the matrices (N, 3, 3) that map x to cross(v, x), for each v in `vectors` (N, 3)."""
    matrices = np.zeros((len(vectors), 3, 3))
    matrices[:, 2, 1], matrices[:, 0, 2], matrices[:, 1, 0] = vectors.T
    return matrices - matrices.mT


def compute_outer_products(vectors: Array) -> Array:
    """Return v vᵀ (N, 3, 3) for each v in `vectors` (N, 3)."""
    return vectors[:, :, None] * vectors[:, None]


def compute_exponential_maps(rotation_vectors: Array) -> tuple[Array, Array]:
    """Return the rotation matrices (N, 3, 3) of `rotation_vectors` (N, 3), and their left Jacobians."""
    angles = np.maximum(compute_norms(rotation_vectors), 1e-4)[:, None, None]
    skews = build_skew_matrices(rotation_vectors)
    squares = skews @ skews
    sincs = np.sin(angles) / angles
    cosine_terms = (1 - np.cos(angles)) / angles**2
    rotations = np.eye(3) + sincs * skews + cosine_terms * squares
    return rotations, np.eye(3) + cosine_terms * skews + (1 - sincs) / angles**2 * squares


class ForwardKinematics:
    """Composes local transforms along a forest in a logarithmic number of array operations."""

    def __init__(self, heads: Array, parents: Array) -> None:
        """Build ancestor tables from `parents` (B,), -1 at a root. `heads` (B, 3) are the bones' pivots."""
        self.heads = heads
        count = len(parents)
        self.parents = np.where(parents < 0, count, parents)  # row `count` is the identity
        self.ancestor_tables = []
        ancestors = np.append(self.parents, count)
        while (ancestors != count).any():
            self.ancestor_tables.append(ancestors)
            ancestors = ancestors[ancestors]

    def compute_transforms(self, rotations: Array, translations: Array) -> Array:
        """Return the motions (B + 1, 4, 4) for local `rotations` (B, 3, 3) and `translations` (B, 3)."""
        transforms = np.tile(np.eye(4), (len(rotations) + 1, 1, 1))
        transforms[:-1, :3, :3] = rotations
        transforms[:-1, :3, 3] = self.heads + translations - np.einsum("bij,bj->bi", rotations, self.heads)
        for ancestors in self.ancestor_tables:
            transforms = transforms[ancestors] @ transforms
        return transforms


def compute_bone_transforms(skeleton: Skeleton, pose: Array) -> Array:
    """Return the rigid motions (B, 4, 4) for a `pose` (B, 6) of rotation vectors and translations."""
    rotations = compute_exponential_maps(pose[:, :3])[0]
    return ForwardKinematics(skeleton.heads, skeleton.parents).compute_transforms(rotations, pose[:, 3:])[:-1]


def _find_major_limbs(skeleton: Skeleton) -> tuple[Array, Array]:
    """Return a mask (L, B) of the bones of each limb of `skeleton`, and the limb weights (L,).

    A weight rises from 0 to 1 as the limb's length, over that of the longest, spans `MAJOR_LIMB_LENGTHS`.
    """
    members = np.unique(skeleton.branches[skeleton.is_limb])[:, None] == skeleton.branches
    limb_lengths = members @ compute_norms(skeleton.tails - skeleton.heads)
    return members, np.interp(limb_lengths / limb_lengths.max(initial=1e-9), MAJOR_LIMB_LENGTHS, [0, 1])


def _compute_spine_weights(skeleton: Skeleton, members: Array, limb_weights: Array) -> Array:
    """Return weights (B,): 1 for a trunk joint of `skeleton` with major limbs on both sides, 0 for none.

    `members` (L, B) and `limb_weights` (L,) are the result of `_find_major_limbs`.
    """
    descendant_weights = limb_weights @ skeleton.is_ancestor[members.argmax(1)]
    smaller_sides = np.minimum(descendant_weights, limb_weights.sum() - descendant_weights)
    return smaller_sides.clip(0, 1) * ~skeleton.is_limb


class JointEnergy:
    """The cost of rotating and translating each joint.

    For a rotation vector w and a translation u, with the hinge axis h and the flexion stiffness k, it is

    wᵀ K w / 2 + friction sqrt(k wᵀ K w) + hyperextension k min(w · h, 0)² / 2 + uᵀ U u / 2

    While a limb is at rest, the spine has more friction, so that rotating the head does not swing that limb.
    """

    def __init__(self, skeleton: Skeleton, bones: Array, settings: GraphSettings) -> None:
        """Precompute the stiffness matrices of `bones` (A,), the active joint indices of `skeleton`."""
        self.settings = settings
        is_base = skeleton.parents[bones] < 0
        axial = compute_outer_products(skeleton.axes[bones])
        transverse = np.eye(3) - axial
        self.hinge_axes = skeleton.hinge_axes[bones]
        off_axis = compute_outer_products(np.cross(self.hinge_axes, skeleton.axes[bones]))
        twist = skeleton.twist_factors[bones, None, None] * axial
        self.anisotropy = transverse + twist + (settings.off_axis_factor - 1) * off_axis
        self.stiffnesses = np.where(is_base, BASE_STIFFNESS, skeleton.stiffnesses[bones])
        self.frictions = np.where(is_base, 0, settings.friction)
        factors = skeleton.hyperextension_factors[bones, None, None]
        self.hyperextension_hessians = factors * compute_outer_products(self.hinge_axes)

        members, self.limb_weights = _find_major_limbs(skeleton)
        self.limb_members = members[:, bones]
        self.spine_weights = _compute_spine_weights(skeleton, members, self.limb_weights)[bones] * ~is_base

        # A joint that rotates easily must not therefore dislocate easily.
        scales = np.maximum(self.stiffnesses, MIN_TRANSLATION_STIFFNESS) / skeleton.radii[bones] ** 2
        scales[is_base] = BASE_STIFFNESS
        shape = settings.shear_stiffness * transverse + settings.stretch_stiffness * axial
        self.translation_hessians = scales[:, None, None] * shape

    def _compute_frictions(self, rotations: Array, progress: float) -> Array:
        limb_angles = self.limb_members @ compute_norms(rotations) / progress
        rest_weights = self.limb_weights / (1 + (limb_angles / self.settings.rest_angle) ** 4)
        spine_friction = self.settings.spine_friction * rest_weights.max(initial=0)
        return self.frictions + spine_friction * self.spine_weights

    def compute_gradient_and_hessian(self, pose: Array, progress: float) -> tuple[Array, Array]:
        """Return the gradient (A, 6) and a positive Hessian (A, 6, 6) at a `pose` (A, 6).

        `progress` is the completed fraction of the handles' motion. While it is below 1 the hinges are biased
        toward flexion, because a straight limb under compression could buckle in any direction.
        """
        rotations = pose[:, :3] - INITIAL_FLEXION * (1 - progress) * self.hinge_axes
        squared_norms = np.einsum("bi,bij,bj->b", rotations, self.anisotropy, rotations)
        smoothed_norms = np.sqrt(squared_norms + FRICTION_SMOOTHING**2)
        factors = 1 + self._compute_frictions(rotations, progress) / smoothed_norms
        is_hyperextended = compute_dot_products(rotations, self.hinge_axes) < 0
        hessians = np.zeros((len(pose), 6, 6))
        hessians[:, :3, :3] = factors[:, None, None] * self.anisotropy
        hessians[is_hyperextended, :3, :3] += self.hyperextension_hessians[is_hyperextended]
        hessians[:, :3, :3] *= self.stiffnesses[:, None, None]
        hessians[:, 3:, 3:] = self.translation_hessians
        return np.einsum("bij,bj->bi", hessians, np.c_[rotations, pose[:, 3:]]), hessians


class Pins(NamedTuple):
    """Position constraints for inverse kinematics: rest `positions` attached to `bones`."""

    bones: Array  # (N,)
    positions: Array  # (N, 3)
    handle_indices: Array  # (N,)
    is_rigid: Array  # (H,) whether each handle moves its pins rigidly


class InverseKinematics:
    """Solves for the joints between the handles. A pose (B, 6) holds each joint's rotation and translation.

    The pins of one handle on one bone act through their centroid and three principal axes, which have the
    same least-squares cost. The time per step is thus independent of the pin count.
    """

    def __init__(self, skeleton: Skeleton, pins: Pins, settings: GraphSettings) -> None:
        self.skeleton = skeleton
        self.pins = pins
        is_ancestor = skeleton.is_ancestor
        self.active_bones = self._find_active_bones(skeleton.parents, is_ancestor)
        # An inactive bone moves with its nearest active ancestor, which is the last one in index order.
        carriers = (is_ancestor[:, self.active_bones] * np.arange(len(self.active_bones))).max(1)
        parents = skeleton.parents[self.active_bones]
        self.kinematics = ForwardKinematics(
            skeleton.heads[self.active_bones], np.where(parents < 0, -1, carriers[parents])
        )
        self.energy = JointEnergy(skeleton, self.active_bones, settings)

        keys, self.groups = np.unique(
            np.c_[carriers[pins.bones], pins.handle_indices], axis=0, return_inverse=True
        )
        self.group_bones, self.group_handles = keys.T
        pinned_bones = self.active_bones[self.group_bones]
        self.influences = is_ancestor[np.ix_(pinned_bones, self.active_bones)].T.astype(float)
        fractions = np.bincount(self.groups) / np.bincount(pins.handle_indices)[self.group_handles]
        self.group_scales = np.sqrt(PIN_WEIGHT * fractions)[:, None, None]
        self.centroids = segment_mean(self.groups, pins.positions)
        offsets = pins.positions - self.centroids[self.groups]
        variances, directions = np.linalg.eigh(segment_mean(self.groups, compute_outer_products(offsets)))
        deviations = np.sqrt(variances.clip(1e-14))
        whitening = directions / deviations[:, None]
        self.whitened_offsets = np.einsum("ni,nij->nj", offsets, whitening[self.groups])
        self.principal_axes = (directions * deviations[:, None]).mT

    def _find_active_bones(self, parents: Array, is_ancestor: Array) -> Array:
        """Return the indices of the bases and of pinned bones' ancestors, except within a rigid handle."""
        is_pinned = np.zeros((len(self.pins.is_rigid), len(parents)), bool)
        is_pinned[self.pins.handle_indices, self.pins.bones] = True
        leads_to_handle = is_pinned @ is_ancestor
        is_interior = (leads_to_handle.sum(0) == 1) & (leads_to_handle & is_pinned[:, parents]).any(0)
        is_interior &= self.pins.is_rigid @ leads_to_handle
        return np.flatnonzero((leads_to_handle.any(0) & ~is_interior) | (parents < 0))

    def _reduce_targets(self, targets: Array) -> Array:
        """Reduce the pin `targets` (N, 3) to those (G, 4, 3) of each group's centroid and principal axes."""
        centroids = segment_mean(self.groups, targets)
        offsets = targets - centroids[self.groups]
        axes = segment_mean(self.groups, self.whitened_offsets[:, :, None] * offsets[:, None])
        return np.concatenate([centroids[:, None], axes], 1)

    def _compute_gauss_newton_step(self, pose: Array, targets: Array, progress: float) -> Array:
        """Return the Gauss-Newton step (A, 6) from `pose` (A, 6) to `targets`, solved in constraint space."""
        rotations, left_jacobians = compute_exponential_maps(pose[:, :3])
        transforms = self.kinematics.compute_transforms(rotations, pose[:, 3:])
        parent_rotations = transforms[self.kinematics.parents, :3, :3]
        rotated_heads = np.einsum("bij,bj->bi", transforms[:-1, :3, :3], self.kinematics.heads)
        heads = rotated_heads + transforms[:-1, :3, 3]
        twists = np.zeros((len(pose), 6, 6))  # from a joint's parameters to angular and linear velocity
        twists[:, :3, :3] = parent_rotations @ left_jacobians
        twists[:, 3:, :3] = build_skew_matrices(heads) @ twists[:, :3, :3]
        twists[:, 3:, 3:] = parent_rotations

        group_count = len(self.group_bones)
        group_transforms = transforms[self.group_bones]
        rest_vectors = np.concatenate([self.centroids[:, None], self.principal_axes], 1)
        vectors = rest_vectors @ group_transforms[:, :3, :3].mT
        vectors[:, 0] += group_transforms[:, :3, 3]
        velocities = np.zeros((group_count, 12, 6))
        velocities[..., :3] = -build_skew_matrices(vectors.reshape(-1, 3)).reshape(-1, 12, 3)
        velocities[:, :3, 3:] = np.eye(3)
        bases, triangles = np.linalg.qr(self.group_scales * velocities)
        residuals = np.einsum("gki,gk->gi", bases, (self.group_scales * (vectors - targets)).reshape(-1, 12))
        blocks = (triangles @ twists[:, None] * self.influences[..., None, None]).reshape(len(pose), -1, 6)

        gradients, hessians = self.energy.compute_gradient_and_hessian(pose, progress)
        compliances = np.linalg.inv(hessians + DAMPING * np.eye(6))
        jacobian = blocks.swapaxes(0, 1).reshape(6 * group_count, -1)
        responses = (blocks @ compliances).swapaxes(0, 1).reshape(6 * group_count, -1)
        system = responses @ jacobian.T + np.eye(6 * group_count)
        multipliers = np.linalg.solve(system, residuals.ravel() - responses @ gradients.ravel())
        return -np.einsum("bij,bj->bi", compliances, gradients) - (multipliers @ responses).reshape(-1, 6)

    def _run_gauss_newton(
        self, pose: Array, targets: Array, iteration_count: int, progress: float = 1.0
    ) -> Array:
        """Return `pose` (A, 6) after at most `iteration_count` Gauss-Newton steps toward `targets` (G, 4, 3).

        The trust region shrinks whenever a step reverses the previous one.
        """
        max_step = MAX_STEP
        previous = np.zeros_like(pose)
        for _ in range(iteration_count):
            step = self._compute_gauss_newton_step(pose, targets, progress)
            size = max(compute_norms(step[:, :3]).max(), 1e-12)
            if np.vdot(step[:, :3], previous[:, :3]) < 0:
                max_step = min(max_step, size) / 2
            pose = pose + step * min(1, max_step / size)
            previous = step
            if min(size, max_step) < CONVERGED_STEP:
                break
        return pose

    def _expand_active_pose(self, active_pose: Array) -> Array:
        pose = np.zeros((self.skeleton.bone_count, 6))
        pose[self.active_bones] = active_pose
        return pose

    def solve_pose(self, targets: Array, handle_rotations: Array) -> Array:
        """Return the pose (B, 6) for `targets`, solved by continuation from the rest pose.

        Args:
            targets: (N, 3) the pins' targets.
            handle_rotations: (H, 3) rotation vectors, which give the direction and the number of revolutions.
        """
        positions = self.pins.positions
        handles = self.pins.handle_indices
        offsets = positions - segment_mean(handles, positions)[handles]

        def rotate_offsets(progress: float) -> Array:
            rotations = compute_exponential_maps(progress * handle_rotations)[0]
            return np.einsum("nij,nj->ni", rotations[handles], offsets) - offsets

        translations = targets - positions - rotate_offsets(1)
        max_angle = compute_norms(handle_rotations).max()
        stage_count = int(np.clip(max_angle / MAX_STAGE_ROTATION, MIN_STAGE_COUNT, MAX_STAGE_COUNT))
        pose = np.c_[INITIAL_FLEXION * self.energy.hinge_axes, np.zeros((len(self.active_bones), 3))]
        for progress in np.arange(1, stage_count) / stage_count:
            stage_targets = positions + progress * translations + rotate_offsets(progress)
            pose = self._run_gauss_newton(
                pose, self._reduce_targets(stage_targets), STAGE_ITERATIONS, progress
            )
        pose = self._run_gauss_newton(pose, self._reduce_targets(targets), FINAL_ITERATIONS)
        return self._expand_active_pose(pose)

    def compute_residuals(self, transforms: Array, targets: Array) -> Array:
        """Return the mean distance (B,) of each bone's pins, under `transforms` (B, 4, 4), from `targets`."""
        motions = transforms[self.pins.bones]
        posed_pins = np.einsum("nij,nj->ni", motions[:, :3, :3], self.pins.positions) + motions[:, :3, 3]
        return segment_mean(
            self.pins.bones, compute_norms(posed_pins - targets), count=self.skeleton.bone_count
        )

    def refine_pose(self, pose: Array, targets: Array, iteration_count: int) -> Array:
        """Return the pose (B, 6) for `targets` (N, 3), warm-started from `pose` (B, 6)."""
        reduced = self._reduce_targets(targets)
        flexed = self._run_gauss_newton(pose[self.active_bones], reduced, 1, 0.75)
        return self._expand_active_pose(self._run_gauss_newton(flexed, reduced, iteration_count))
