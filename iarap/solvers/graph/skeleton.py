"""Bones on a curve skeleton, with the elastic properties of their joints."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import dijkstra

from iarap.geometry.arrays import Array, compute_norms, normalize_rows
from iarap.geometry.graphs import build_adjacency_matrix, list_tree_edges
from iarap.solvers.graph.curve_skeleton import CurveSkeleton
from iarap.solvers.graph.joints import Joint, JointRole, MarkedJoints
from iarap.solvers.graph.limbs import (
    BodyAxes,
    Branch,
    Limb,
    compute_vector_rejection,
    estimate_body_axes,
    extract_branches,
    find_forked_limbs,
    find_limb_pairs,
    find_single_limb,
    reroot_skeleton_at_thick_end,
)
from iarap.solvers.graph.settings import GraphSettings

KNEE_PRIOR = 2.7  # how far forward a knee is assumed to be bent at rest, in units of `rest_bend`
ELBOW_PRIOR = 1.3  # the same for an elbow, backward
MARKED_BEND_FACTOR = 30.0  # on the stiffness against a stated direction


class Anatomy(NamedTuple):
    """A curve skeleton, decomposed into branches, with the limbs among them and the body's orientation."""

    curves: CurveSkeleton
    branches: list[Branch]
    limbs: dict[Branch, Limb]
    axes: BodyAxes
    paired_branches: dict[Branch, Branch]  # the other limb of each pair


class _Bone(NamedTuple):
    """One row of a `Skeleton`."""

    head: Array
    tail: Array
    parent: int
    radius: float
    axis: Array
    hinge_axis: Array
    stiffness: float
    twist_factor: float
    hyperextension_factor: float
    is_limb: bool
    is_marked: bool
    branch: int


@dataclass(frozen=True, eq=False)
class Skeleton:
    """B bones, parents first. Each rotates about its head. A bone without a parent moves freely."""

    heads: Array  # (B, 3)
    tails: Array  # (B, 3)
    parents: Array  # (B,) -1 for the base of a body
    radii: Array  # (B,) of the body around each joint
    axes: Array  # (B, 3) unit vectors along the bones
    hinge_axes: Array  # (B, 3) the axis of natural flexion, scaled by its certainty; zero for a ball joint
    stiffnesses: Array  # (B,) against flexion
    twist_factors: Array  # (B,) on the stiffness about the bone's axis
    hyperextension_factors: Array  # (B,) on the stiffness against the hinge axis
    is_limb: Array  # (B,)
    is_marked: Array  # (B,)
    branches: Array  # (B,) the first node of each bone's branch on the curve skeleton

    @property
    def edges(self) -> Array:
        """(E, 2) each bone that has a parent, and that parent."""
        return list_tree_edges(self.parents)

    @property
    def bone_count(self) -> int:
        return len(self.parents)

    @cached_property
    def is_ancestor(self) -> Array:
        """(B, B) whether the bone of each column is the bone of the row, or one of its ancestors."""
        is_ancestor = np.eye(self.bone_count, dtype=bool)
        for bone, parent in self.edges:
            is_ancestor[bone] |= is_ancestor[parent]
        return is_ancestor

    @cached_property
    def hop_counts(self) -> Array:
        """(B, B) the number of joints between two bones, or infinity between two bodies."""
        return dijkstra(build_adjacency_matrix(self.edges, self.bone_count), unweighted=True)


def analyze_anatomy(
    curves: CurveSkeleton, cluster_areas: Array, cluster_size: float, settings: GraphSettings
) -> Anatomy:
    """Split `curves` into branches, and find the limbs among them.

    Args:
        curves: The curve skeleton, rooted in the trunk.
        cluster_areas: (C,) the areas of the surface clusters.
        cluster_size: The edge length of the largest cluster.
        settings: The solver's settings.
    """
    forked_limbs = find_forked_limbs(curves, cluster_areas, settings)
    branches = extract_branches(curves, cluster_areas, settings.fork_ratio, forked_limbs)
    pairs = find_limb_pairs(branches, cluster_areas.sum(), cluster_size, settings)
    limbs = {limb.branch: limb for pair in pairs for limb in pair}
    paired_branches = {limb.branch: mate.branch for pair in pairs for limb, mate in (pair, pair[::-1])}
    return Anatomy(curves, branches, limbs, estimate_body_axes(pairs), paired_branches)


def analyze_unrooted_anatomy(
    curves: CurveSkeleton, cluster_areas: Array, cluster_size: float, settings: GraphSettings
) -> Anatomy:
    """Run `analyze_anatomy` on `curves` with an arbitrary root, where the shape may be a single limb."""
    anatomy = analyze_anatomy(curves, cluster_areas, cluster_size, settings)
    limb_area = sum(branch.area for branch in anatomy.limbs)
    if not anatomy.branches or (curves.parents < 0).sum() > 1 or limb_area > 0.2 * cluster_areas.sum():
        return anatomy
    rerooted = analyze_anatomy(reroot_skeleton_at_thick_end(curves), cluster_areas, cluster_size, settings)
    limb = find_single_limb(rerooted.branches[0], settings)
    return rerooted._replace(limbs=rerooted.limbs | {limb.branch: limb}) if limb else anatomy


def _compute_leg_score(limb: Limb, anatomy: Anatomy) -> float:
    """Return a score from 0 (arm) to 1 (leg), from the tip depth of `limb` along `anatomy.axes.down`."""
    depths = (anatomy.curves.positions - anatomy.curves.positions[0]) @ anatomy.axes.down
    return float(np.interp(depths[limb.branch.nodes[-1]] / (depths.max() + 1e-9), [0.6, 0.8], [0, 1]))


def _estimate_bend_direction(
    joints: list[Joint], index: int, limb: Limb, anatomy: Anatomy, settings: GraphSettings
) -> Array:
    """Return the direction (3,) in which `joints[index]` moves when `limb` flexes, in units of `rest_bend`.

    It is the bend at rest plus a prior: `KNEE_PRIOR` forward for a leg, or `ELBOW_PRIOR` backward for an arm.
    """
    neighborhood = joints[max(index - 1, 0) : index + 2]
    arc_length = joints[index].arc_length
    if len(neighborhood) == 3 and all(joint.mark_index is not None for joint in neighborhood):
        start, middle, end = (joint.position for joint in neighborhood)
    else:
        first = min(neighborhood[0].arc_length, arc_length - 0.2 * limb.length)
        last = max(neighborhood[-1].arc_length, arc_length + 0.25 * limb.length)
        start, middle, end = limb.branch.interpolate_position(np.array([first, arc_length, last]))
    offset = compute_vector_rejection(middle - start, normalize_rows(end - start))
    bend = offset * 0.7 / (compute_norms(end - start) + 1e-9) / settings.rest_bend
    bend *= bend @ bend / (bend @ bend + 1)
    prior = np.interp(_compute_leg_score(limb, anatomy), [0, 1], [-ELBOW_PRIOR, KNEE_PRIOR])
    return bend + prior * anatomy.axes.forward


def _compute_limb_stiffness(role: JointRole, leg_score: float, settings: GraphSettings) -> float:
    if role is JointRole.GIRDLE:
        return settings.girdle_stiffness ** (1 - leg_score) * settings.leg_girdle_stiffness**leg_score
    by_role = {JointRole.ROOT: settings.root_stiffness, JointRole.HINGE: settings.hinge_stiffness}
    return by_role.get(role, settings.distal_stiffness)


def _compute_digit_factor(limb: Limb, anatomy: Anatomy) -> float:
    """Return the stiffness factor of `limb`: its radius over its parent limb's, at most 1, or 1 without one.

    A finger or a toe thus bends before its hand or foot.
    """
    carriers = [each for each in anatomy.limbs.values() if limb.branch.nodes[0] in each.branch.nodes[1:]]
    return min(1, limb.radius / carriers[0].radius) if carriers else 1


def _build_bone(
    joints: list[Joint],
    index: int,
    parent: int,
    anatomy: Anatomy,
    marks: MarkedJoints,
    settings: GraphSettings,
) -> _Bone:
    """Build the bone that starts at `joints[index]`. The `joints` are those of one branch, in order."""
    joint = joints[index]
    branch = joint.branch
    limb = anatomy.limbs.get(branch)
    is_last = index + 1 == len(joints)
    tail = branch.positions[-1] if is_last else joints[index + 1].position
    radius = float(branch.interpolate_radius(joint.arc_length))
    before, after = branch.interpolate_position(joint.arc_length + np.array([-radius, radius]))
    axis = normalize_rows(tail - joint.position + 0.1 * (after - before))

    if limb:
        stiffness = _compute_limb_stiffness(joint.role, _compute_leg_score(limb, anatomy), settings)
        stiffness *= _compute_digit_factor(limb, anatomy)
        radius = radius if joint.role is JointRole.GIRDLE else limb.radius
    else:
        start = joints[index - 1].arc_length if index else -joint.arc_length
        end = branch.arc_lengths[-1] + radius if is_last else joints[index + 1].arc_length
        stiffness = radius / max((end - start) / 2, radius / 2)
        stiffness *= (radius / anatomy.curves.radii[0]) ** settings.width_exponent
        stiffness *= settings.appendage_stiffness if joint.role is JointRole.APPENDAGE else 1
        stiffness *= settings.unmarked_factor if len(marks.positions) and joint.mark_index is None else 1

    bend = np.zeros(3)
    hyperextension_factor = settings.hyperextension_factor
    if joint.mark_index is not None and marks.bend_directions[joint.mark_index].any():
        bend = 1e3 * normalize_rows(marks.bend_directions[joint.mark_index])
        hyperextension_factor *= MARKED_BEND_FACTOR
        stiffness = min(stiffness, settings.hinge_stiffness)
    elif limb and joint.role is JointRole.HINGE:
        bend = _estimate_bend_direction(joints, index, limb, anatomy, settings)
    hinge_axis = np.cross(bend, axis)
    hinge_axis /= np.hypot(compute_norms(hinge_axis), 0.25)
    twist_factors = {
        JointRole.HINGE: settings.off_axis_factor,
        JointRole.DISTAL: settings.distal_twist_factor,
    }
    twist_factor = twist_factors.get(joint.role, settings.twist_factor)
    is_marked = joint.mark_index is not None
    stiffness *= settings.marked_factor if is_marked else 1
    return _Bone(
        head=joint.position,
        tail=tail,
        parent=parent,
        radius=radius,
        axis=axis,
        hinge_axis=hinge_axis,
        stiffness=stiffness,
        twist_factor=twist_factor,
        hyperextension_factor=hyperextension_factor,
        is_limb=bool(limb),
        is_marked=is_marked,
        branch=branch.nodes[1],
    )


def _build_base_bone(curves: CurveSkeleton, root: int) -> _Bone:
    """Build the zero-length base bone at node `root` of `curves`. Its motion has a negligible energy."""
    return _Bone(
        head=curves.positions[root],
        tail=curves.positions[root],
        parent=-1,
        radius=curves.radii[root],
        axis=np.zeros(3),
        hinge_axis=np.zeros(3),
        stiffness=1,
        twist_factor=1,
        hyperextension_factor=1,
        is_limb=False,
        is_marked=False,
        branch=root,
    )


def build_skeleton(
    anatomy: Anatomy, joints: list[Joint], marks: MarkedJoints, settings: GraphSettings
) -> tuple[Skeleton, Array]:
    """Connect the `joints` on `anatomy` into bones. `marks` has the bend directions of the marked ones.

    Returns:
        The skeleton, and the bone (N,) that each node of `anatomy.curves` belongs to.
    """
    curves = anatomy.curves
    node_bones = np.zeros(len(curves.radii), int)
    bones: list[_Bone] = []
    for root in np.flatnonzero(curves.parents < 0):
        node_bones[root] = len(bones)
        bones.append(_build_base_bone(curves, root))
    for branch in anatomy.branches:
        members = sorted(
            (joint for joint in joints if joint.branch is branch), key=lambda joint: joint.arc_length
        )
        parent = node_bones[branch.nodes[0]]
        node_bones[branch.nodes[1:]] = parent
        for index, joint in enumerate(members):
            bones.append(_build_bone(members, index, parent, anatomy, marks, settings))
            parent = len(bones) - 1
            is_marked_root = joint.role is JointRole.ROOT and joint.mark_index is not None
            margin = settings.root_margin * bones[-1].radius * is_marked_root
            node_bones[branch.nodes[1:][branch.arc_lengths[1:] >= joint.arc_length - margin]] = parent
    return Skeleton(*map(np.array, zip(*bones, strict=True))), node_bones
