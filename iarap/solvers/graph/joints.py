"""Joint placement along the branches of a curve skeleton, and merging with the marked joints."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from iarap.geometry.arrays import Array, compute_norms
from iarap.solvers.graph.limbs import Branch, Limb, locate_extra_hinges
from iarap.solvers.graph.settings import GraphSettings

MAX_FLEXIBLE_JOINTS = 12  # on one branch
DISTAL_JOINT_COUNT = 4
LAST_DISTAL_POSITION = 0.92
MATCH_DISTANCE = 0.2  # of a limb's length; a mark this near a shoulder or an elbow replaces it
MIDLINE_RATIO = 0.8  # the largest ratio of a mark's distances from a limb and from the paired limb
SUPPRESSION_DISTANCE = 1.5  # in radii; a mark this near any other joint replaces it


class JointRole(Enum):
    """The anatomical type of a joint, which determines its stiffness."""

    TRUNK = auto()
    APPENDAGE = auto()  # in a neck, a tail or another unpaired branch
    GIRDLE = auto()  # where a limb leaves the spine: a clavicle or a scapula
    ROOT = auto()  # a shoulder or a hip
    HINGE = auto()  # an elbow or a knee
    DISTAL = auto()  # in a wrist or an ankle, whose exact position is uncertain


class MarkedJoints(NamedTuple):
    """The joints specified by the user or the input file, in canonical coordinates."""

    positions: Array = np.zeros((0, 3))  # (M, 3)
    bend_directions: Array = np.zeros((0, 3))  # (M, 3) how each moves when its limb folds, or zero


@dataclass(frozen=True, eq=False)
class Joint:
    """A joint at `arc_length` along a branch. A marked joint's `position` may lie off the branch."""

    branch: Branch
    arc_length: float
    position: Array  # (3,)
    role: JointRole
    mark_index: int | None = None  # its index in `MarkedJoints`


def _place_limb_joints(limb: Limb, settings: GraphSettings) -> list[tuple[float, JointRole]]:
    hinges = [limb.hinge, *locate_extra_hinges(limb)]
    distal = np.linspace(limb.wrist - settings.wrist_margin, LAST_DISTAL_POSITION, DISTAL_JOINT_COUNT)
    joints = [(limb.root_arc_length, JointRole.ROOT)]
    joints += [(limb.compute_arc_length(position), JointRole.HINGE) for position in hinges]
    joints += [(limb.compute_arc_length(position), JointRole.DISTAL) for position in distal]
    girdle = min(settings.girdle_offset * limb.branch.radii[0], limb.root_arc_length / 3)
    if limb.root_arc_length - girdle > limb.radius / 2:
        joints.append((girdle, JointRole.GIRDLE))
    return joints


def _place_flexible_joints(branch: Branch, cluster_size: float) -> list[tuple[float, JointRole]]:
    """Return the arc lengths and roles of joints spaced one local radius apart along `branch`.

    The spacing is at least 1.5 `cluster_size`, and the count at most `MAX_FLEXIBLE_JOINTS`.
    """
    min_spacing = max(1.5 * cluster_size, branch.length / MAX_FLEXIBLE_JOINTS)
    counts = np.append(0, (np.diff(branch.arc_lengths) / np.maximum(branch.radii[1:], min_spacing)).cumsum())
    count = max(1, round(counts[-1]))
    arc_lengths = np.interp((np.arange(count) + 0.5) / count * counts[-1], counts, branch.arc_lengths)
    return [(arc_length, _get_flexible_role(branch)) for arc_length in arc_lengths]


def _get_flexible_role(branch: Branch) -> JointRole:
    return JointRole.APPENDAGE if branch.is_terminal else JointRole.TRUNK


def place_joints(
    branches: list[Branch], limbs: dict[Branch, Limb], cluster_size: float, settings: GraphSettings
) -> list[Joint]:
    """Return anatomical joints for each of `limbs`, and evenly spaced joints for the other `branches`.

    `cluster_size` sets the minimum spacing of the latter.
    """
    joints = []
    for branch in branches:
        limb = limbs.get(branch)
        placed = _place_limb_joints(limb, settings) if limb else _place_flexible_joints(branch, cluster_size)
        joints += [Joint(branch, arc, branch.interpolate_position(arc), role) for arc, role in placed]
    return joints


def infer_joint_role(
    branch: Branch, limb: Limb | None, arc_length: float, settings: GraphSettings
) -> JointRole:
    """Return the role of a marked joint at `arc_length` on `branch` that replaces no root or hinge joint."""
    if limb is None:
        return _get_flexible_role(branch)
    if arc_length < limb.root_arc_length:
        return JointRole.GIRDLE
    distal_start = limb.compute_arc_length(limb.wrist - 2 * settings.wrist_margin)
    return JointRole.HINGE if arc_length < distal_start else JointRole.DISTAL


def project_points_onto_branch(branch: Branch, points: Array) -> tuple[Array, Array]:
    """Return the arc lengths (M,) and distances (M,) of the projections of `points` (M, 3) on `branch`."""
    samples = np.linspace(0, branch.arc_lengths[-1], 200)
    distances = compute_norms(branch.interpolate_position(samples) - points[:, None])
    return samples[distances.argmin(1)], distances.min(1)


def merge_marked_joints(
    joints: list[Joint],
    limbs: dict[Branch, Limb],
    paired_branches: dict[Branch, Branch],
    marks: MarkedJoints,
    settings: GraphSettings,
) -> list[Joint]:
    """Return `joints` with `marks` inserted, each replacing its match in a minimum-cost assignment.

    Args:
        joints: The result of `place_joints`.
        limbs: A mapping from each limb branch to its `Limb`.
        paired_branches: The branch of the other limb of each pair.
        marks: The user's joints, which keep their positions.
        settings: The solver's settings.
    """
    count = len(marks.positions)
    if not (count and joints):
        return joints
    branches = list(dict.fromkeys(joint.branch for joint in joints))
    projections = [project_points_onto_branch(branch, marks.positions) for branch in branches]
    arc_lengths, distances = np.stack(projections, 2)
    nearest = distances.argmin(1)

    # A mark either takes the role of a limb's joint, or becomes an additional joint on the nearest branch.
    bonuses = {
        JointRole.GIRDLE: MATCH_DISTANCE / 2,
        JointRole.ROOT: MATCH_DISTANCE,
        JointRole.HINGE: MATCH_DISTANCE,
    }
    named = [joint for joint in joints if joint.role in bonuses]
    costs = []
    for joint in named:
        bonus = np.full(count, bonuses[joint.role] * limbs[joint.branch].length)
        if joint.branch in paired_branches:  # a mark that is as near to the other limb lies on the spine
            limb_distances = distances[:, branches.index(joint.branch)]
            paired_distances = distances[:, branches.index(paired_branches[joint.branch])]
            bonus *= limb_distances < MIDLINE_RATIO * paired_distances
        costs.append(compute_norms(marks.positions - joint.position) - bonus)
    matches = linear_sum_assignment(np.column_stack(costs + [distances.min(1)] * count))[1]

    marked = []
    for mark, match in enumerate(matches):
        if match < len(named):
            joint = named[match]
            # Marks beyond the start of the branch project to one point. The blend keeps their order.
            arc_length = 0.9 * arc_lengths[mark, branches.index(joint.branch)] + 0.1 * joint.arc_length
            branch = joint.branch
            role = joint.role
        else:
            branch = branches[nearest[mark]]
            arc_length = arc_lengths[mark, nearest[mark]]
            role = infer_joint_role(branch, limbs.get(branch), arc_length, settings)
        marked.append(Joint(branch, arc_length, marks.positions[mark], role, mark))

    def is_suppressed(joint: Joint) -> bool:
        if joint.role in (JointRole.ROOT, JointRole.HINGE):
            return False
        max_distance = SUPPRESSION_DISTANCE * joint.branch.interpolate_radius(joint.arc_length)
        return any(
            each.branch is joint.branch and abs(each.arc_length - joint.arc_length) < max_distance
            for each in marked
        )

    replaced = {named[match] for match in matches if match < len(named)}
    return marked + [joint for joint in joints if joint not in replaced and not is_suppressed(joint)]
