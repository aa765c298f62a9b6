"""Generated, clothed figures with a known skeleton."""

from dataclasses import dataclass
from functools import cache, reduce

import numpy as np
from scipy.spatial.transform import Rotation
from scipy.special import softmax
from support.shapes import concatenate_meshes, make_icosphere, translate_mesh

from iarap.geometry.arrays import compute_norms
from iarap.geometry.isosurface import extract_zero_set
from iarap.geometry.mesh.core import Mesh, remove_unreferenced_vertices

# Each bone's parent. The figure stands along +y and faces +z, with its left side at x > 0.
BONE_PARENTS = {"pelvis": None, "chest": "pelvis", "neck": "chest", "head": "neck"}
for side in "LR":
    BONE_PARENTS |= {f"upper_arm.{side}": "chest", f"forearm.{side}": f"upper_arm.{side}"}
    BONE_PARENTS |= {f"hand.{side}": f"forearm.{side}", f"thigh.{side}": "pelvis"}
    BONE_PARENTS |= {f"shin.{side}": f"thigh.{side}", f"foot.{side}": f"shin.{side}"}
BONE_NAMES = list(BONE_PARENTS)
EXTREMITIES = ("pelvis", "head", "hand.L", "hand.R", "foot.L", "foot.R")
BOUNDS = np.array([[-0.95, -0.1, -0.25], [0.95, 1.95, 0.3]])
BLEND_WIDTH = 0.012


def build_capsules(rng):
    """Return the capsule (head, tail, head radius, tail radius) of each bone, by bone name.

    The body proportions and the arm angle are sampled from `rng`.
    """
    girth, limb_girth = rng.uniform(0.9, 1.25, 2)
    hip_height = rng.uniform(0.84, 0.95)
    angle = rng.uniform(0.5, 1.3)
    capsules = {
        "pelvis": ((0, hip_height + 0.06, 0), (0, 1.12, 0), 0.125 * girth, 0.11 * girth),
        "chest": ((0, 1.12, 0), (0, 1.32, 0), 0.11 * girth, 0.13 * girth),
        "neck": ((0, 1.44, 0), (0, 1.56, 0), 0.05, 0.045),
        "head": ((0, 1.62, 0.01), (0, 1.68, 0.01), 0.09, 0.1),
    }
    for side, sign in (("L", 1), ("R", -1)):
        direction = np.array([sign * np.sin(angle), -np.cos(angle), 0])
        shoulder = np.array([sign * 0.15 * girth, 1.38, 0])
        elbow = shoulder + 0.29 * direction - [0, 0, 0.015]
        wrist = shoulder + 0.55 * direction
        hip = sign * 0.085 * girth, hip_height, 0
        knee = sign * 0.125 * girth, 0.54 * hip_height, 0.015
        ankle = sign * 0.15 * girth, 0.08, 0
        capsules |= {
            f"upper_arm.{side}": (shoulder, elbow, 0.05 * limb_girth, 0.04 * limb_girth),
            f"forearm.{side}": (elbow, wrist, 0.04 * limb_girth, 0.027),
            f"hand.{side}": (wrist, wrist + 0.13 * direction, 0.027, 0.034),
            f"thigh.{side}": (hip, knee, 0.075 * limb_girth, 0.052 * limb_girth),
            f"shin.{side}": (knee, ankle, 0.052 * limb_girth, 0.035),
            f"foot.{side}": (ankle, (ankle[0], 0.03, 0.17), 0.04, 0.032),
        }
    return capsules


def compute_bone_distances(capsules, points):
    """Return the approximate signed distances (N, B) from `points` (N, 3) to each of `capsules`."""
    columns = []
    for head, tail, head_radius, tail_radius in map(capsules.get, BONE_NAMES):
        axis = np.subtract(tail, head)
        fractions = ((points - head) @ axis / (axis @ axis)).clip(0, 1)
        radii = head_radius + fractions * (tail_radius - head_radius)
        columns.append(compute_norms(points - head - np.outer(fractions, axis)) - radii)
    return np.column_stack(columns)


def extract_offset_surface(capsules, offset, resolution):
    """Return the surface at the distance `offset` from the smooth union of `capsules`."""

    def compute_distances(points):
        exponents = -compute_bone_distances(capsules, points) / BLEND_WIDTH
        return -BLEND_WIDTH * np.logaddexp.reduce(exponents, 1) - offset

    return extract_zero_set(compute_distances, BOUNDS, resolution)


def build_garment(capsules, offset, bone_prefixes):
    """Return the open subset of the surface at `offset` from `capsules` that `bone_prefixes` selects.

    A face is kept if the name of the nearest bone of each of its vertices starts with one of the prefixes.
    """
    vertices, faces = extract_offset_surface(capsules, offset, 72)
    is_covered = np.array([name.startswith(bone_prefixes) for name in BONE_NAMES])
    is_kept = is_covered[compute_bone_distances(capsules, vertices).argmin(1)]
    return remove_unreferenced_vertices(Mesh(vertices, faces[is_kept[faces].all(1)]))[0]


@dataclass(frozen=True)
class SkinnedFigure:
    """A mesh with its ground-truth rig.

    The methods' `rotations` argument maps bone names to local rotation vectors in degrees.
    """

    mesh: Mesh
    joints: dict  # the head (3,) of each bone, by name
    weights: np.ndarray  # (V, B)

    def compute_bone_transforms(self, rotations):
        """Return the world (rotation, translation) of each bone for the local `rotations`, by bone name."""
        transforms = {None: (Rotation.identity(), np.zeros(3))}
        for name, parent in BONE_PARENTS.items():
            local = Rotation.from_rotvec(rotations.get(name, (0, 0, 0)), degrees=True)
            rotation, translation = transforms[parent]
            offset = self.joints[name] - local.apply(self.joints[name])
            transforms[name] = rotation * local, translation + rotation.apply(offset)
        return transforms

    def compute_pose(self, rotations):
        """Return the vertices (V, 3) posed by linear blend skinning with `rotations`."""
        transforms = map(self.compute_bone_transforms(rotations).get, BONE_NAMES)
        positions = [rotation.apply(self.mesh.vertices) + translation for rotation, translation in transforms]
        return np.einsum("vb,bvi->vi", self.weights, positions)

    def get_vertex_indices(self, bone):
        """Return the indices of the vertices whose skinning weight for `bone` exceeds 0.95."""
        return np.flatnonzero(self.weights[:, BONE_NAMES.index(bone)] > 0.95)

    def build_handles(self, rotations, bones=EXTREMITIES):
        """Return one rigid handle for each of `bones`, with that bone's world transform for `rotations`."""
        transforms = self.compute_bone_transforms(rotations)
        handles = []
        for name in bones:
            rotation, translation = transforms[name]
            handles.append({"name": name, "select": {"vertices": self.get_vertex_indices(name)}})
            if rotation.magnitude() > 1e-9:
                degrees = np.degrees(rotation.magnitude())
                handles[-1]["rotate"] = {"axis": rotation.as_rotvec(), "degrees": degrees, "about": [0, 0, 0]}
            if compute_norms(translation) > 1e-9:
                handles[-1]["translate"] = translation
        return handles

    def compute_relative_pose_error(self, rotations, posed):
        """Return the mean error of `posed` (V, 3) against the ground-truth pose for `rotations`.

        The error is a percentage of the mean ground-truth displacement. Both exclude the vertices of
        `EXTREMITIES`.
        """
        expected = self.compute_pose(rotations)
        is_free = np.ones(len(posed), bool)
        is_free[np.hstack([self.get_vertex_indices(name) for name in EXTREMITIES])] = False
        motions = compute_norms(expected - self.mesh.vertices)
        return 100 * compute_norms(posed - expected)[is_free].sum() / motions[is_free].sum()

    def compute_joint_position(self, bone, posed):
        """Return the mean (3,) of `posed` (V, 3) over vertices within 0.085 of the head of `bone` at rest."""
        return posed[compute_norms(self.mesh.vertices - self.joints[bone]) < 0.085].mean(0)


@cache
def build_figure(seed):
    """Return a `SkinnedFigure` with random proportions from `seed`.

    Its body, shirt, trousers, cap and eyes are separate connected components.
    """
    capsules = build_capsules(np.random.default_rng(seed))
    parts = [
        extract_offset_surface(capsules, 0, 104),
        build_garment(capsules, 0.02, ("chest", "upper_arm", "forearm")),
        build_garment(capsules, 0.012, ("pelvis", "thigh", "shin")),
        build_garment(capsules, 0.01, ("head",)),
        *(translate_mesh(make_icosphere(1, 0.015), [x, 1.66, 0.105]) for x in (-0.035, 0.035)),
    ]
    mesh = reduce(concatenate_meshes, parts)
    weights = softmax(-compute_bone_distances(capsules, mesh.vertices) / 0.01, 1)
    joints = {name: np.array(capsule[0], float) for name, capsule in capsules.items()}
    return SkinnedFigure(mesh, joints, weights)


def sample_rotations(figure, rng):
    """Sample a rotation vector in degrees per bone of `figure` from `rng`, within human joint limits."""
    rotations = {"chest": rng.uniform(-10, 10, 3), "neck": rng.uniform(-15, 15, 3)}
    for side, sign in (("L", 1), ("R", -1)):
        arm_axis = figure.joints[f"hand.{side}"] - figure.joints[f"upper_arm.{side}"]
        elbow_axis = np.cross(arm_axis / compute_norms(arm_axis), [0, 0, 1])
        rotations[f"upper_arm.{side}"] = rng.uniform(0, 50) * elbow_axis + [0, 0, sign * rng.uniform(-15, 35)]
        rotations[f"forearm.{side}"] = rng.uniform(10, 100) * elbow_axis
        rotations[f"thigh.{side}"] = rng.uniform(-70, 15), 0, sign * rng.uniform(0, 15)
        rotations[f"shin.{side}"] = rng.uniform(10, 90), 0, 0
    return rotations
