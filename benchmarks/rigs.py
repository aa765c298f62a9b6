"""Two generated characters with skeletons and skin weights, which provide reference poses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import diags_array
from scipy.spatial.transform import RigidTransform, Rotation

from iarap.geometry.graphs import build_adjacency_matrix, list_half_edges
from iarap.geometry.isosurface import extract_zero_set
from iarap.shapes import demo
from iarap.shapes.demo import Capsule, compute_smooth_union

# The parent of each bone. A bone rotates about the start of its capsule.
PERSON_PARENTS = {
    "hips": None, "chest": "hips", "shoulder": "chest", "neck": "chest", "head": "neck", "nose": "head",
    "upper arm": "shoulder", "forearm": "upper arm", "hand": "forearm", "thumb": "hand",
    "thigh": "hips", "shin": "thigh", "foot": "shin",
}  # fmt: skip
# The parent and the capsule of each bone.
DEER_BONES = {
    "trunk": (None, Capsule((0, 0.85, -0.38), (0, 0.87, 0.33), 0.17, 0.18)),
    "neck": ("trunk", Capsule((0, 0.95, 0.45), (0, 1.32, 0.65), 0.09, 0.055)),
    "head": ("neck", Capsule((0, 1.36, 0.67), (0, 1.3, 0.9), 0.08, 0.04)),
    "tail": ("trunk", Capsule((0, 0.92, -0.55), (0, 0.75, -0.85), 0.035, 0.02)),
    "arm": ("trunk", Capsule((0.12, 0.78, 0.33), (0.13, 0.43, 0.36), 0.06, 0.032)),
    "cannon": ("arm", Capsule((0.13, 0.42, 0.36), (0.13, 0.09, 0.33), 0.03, 0.02)),
    "hoof": ("cannon", Capsule((0.13, 0.07, 0.335), (0.13, 0.03, 0.37), 0.026, 0.032)),
    "thigh": ("trunk", Capsule((0.12, 0.8, -0.36), (0.13, 0.45, -0.48), 0.08, 0.034)),
    "shank": ("thigh", Capsule((0.13, 0.44, -0.48), (0.13, 0.09, -0.42), 0.032, 0.02)),
    "hind hoof": ("shank", Capsule((0.13, 0.07, -0.415), (0.13, 0.03, -0.38), 0.026, 0.032)),
}
WEIGHT_SMOOTHING_ITERATIONS = 25
MAX_CENTRAL_X = 0.06  # a bone that starts at a larger x belongs to a limb, and has a mirror image
JOINT_RADIUS_FACTOR = 1.4  # relative to the radius at the start of the capsule
MIN_HANDLE_WEIGHT = 0.9  # the largest skin weight of a handle's vertex must exceed this

type BoneRotations = Mapping[str, Sequence[float]]  # rotation vectors in degrees, by bone name


@dataclass
class Rig:
    """A mirror-symmetric mesh with skin weights. Only the limbs on its left, at x > 0, have bones.

    Attributes:
        capsules: The volume of each bone.
        parents: The parent of each bone, which must precede it, or None for the root.
    """

    vertices: np.ndarray
    faces: np.ndarray
    capsules: dict[str, Capsule]
    parents: dict[str, str | None]

    def __post_init__(self) -> None:
        self.bone_names = list(self.parents)
        distances = [self.capsules[name].compute_distance(self.vertices) for name in self.bone_names]
        self.nearest_bone_indices = np.argmin(distances, 0)
        self.weights = self._compute_skin_weights()

    def is_central(self, bone_name: str) -> bool:
        return self.capsules[bone_name].start[0] <= MAX_CENTRAL_X

    def _compute_skin_weights(self) -> np.ndarray:
        """Return the one-hot weights (V, bones) of the nearest bones, smoothed along the mesh's edges."""
        bone_indices = self.nearest_bone_indices.copy()
        is_right = self.vertices[:, 0] < 0
        for index, name in enumerate(self.bone_names):
            # A right limb is bound to its nearest central ancestor.
            ancestor = name
            while not self.is_central(ancestor):
                ancestor = self.parents[ancestor]
            bone_indices[(self.nearest_bone_indices == index) & is_right] = self.bone_names.index(ancestor)
        adjacency = build_adjacency_matrix(list_half_edges(self.faces), len(self.vertices))
        averaging_matrix = diags_array(1 / adjacency.sum(1)) @ adjacency
        weights = np.eye(len(self.bone_names))[bone_indices]
        for _ in range(WEIGHT_SMOOTHING_ITERATIONS):
            weights = averaging_matrix @ weights
        return weights

    def compute_transforms(self, rotations: BoneRotations) -> dict[str | None, tuple[Rotation, np.ndarray]]:
        """Return the world rotation and translation of each bone, for the local `rotations`."""
        transforms: dict[str | None, tuple[Rotation, np.ndarray]] = {None: (Rotation.identity(), np.zeros(3))}
        for name, parent in self.parents.items():
            rotation = Rotation.from_rotvec(rotations.get(name, (0, 0, 0)), degrees=True)
            center = self.build_joint(name)["center"]
            parent_rotation, parent_translation = transforms[parent]
            translation = parent_translation + parent_rotation.apply(center - rotation.apply(center))
            transforms[name] = (parent_rotation * rotation, translation)
        return transforms

    def compute_pose(self, rotations: BoneRotations) -> np.ndarray:
        """Return the vertices (V, 3) for the local `rotations`, by dual quaternion skinning."""
        transforms = self.compute_transforms(rotations)
        world_rotations = Rotation.concatenate([transforms[name][0] for name in self.bone_names])
        translations = np.array([transforms[name][1] for name in self.bone_names])
        dual_quaternions = RigidTransform.from_components(translations, world_rotations).as_dual_quat()
        return RigidTransform.from_dual_quat(self.weights @ dual_quaternions).apply(self.vertices)

    def build_joint(self, bone_name: str) -> dict:
        """Return the joint at the start of a bone, as an entry of a handle file's `joints`."""
        capsule = self.capsules[bone_name]
        x, y, z = capsule.start
        center = [0.0 if self.is_central(bone_name) else x, y, z]
        return {"center": center, "radius": JOINT_RADIUS_FACTOR * capsule.start_radius}

    def build_handle(self, bone_name: str, rotations: BoneRotations, is_left: bool = True) -> dict:
        """Return a handle on the vertices that a bone dominates, with its transform for `rotations`.

        Unless `is_left`, the handle pins the bone's mirror image instead.
        """
        is_nearest = self.nearest_bone_indices == self.bone_names.index(bone_name)
        is_on_side = ((self.vertices[:, 0] > 0) == is_left) | self.is_central(bone_name)
        is_selected = is_nearest & is_on_side & (self.weights.max(1) > MIN_HANDLE_WEIGHT)
        rotation, translation = self.compute_transforms(rotations if is_left else {})[bone_name]
        handle = {"select": {"vertices": np.flatnonzero(is_selected)}, "translate": translation}
        rotation_vector = rotation.as_rotvec(degrees=True)
        if rotation_vector.any():
            angle = np.linalg.norm(rotation_vector)
            handle["rotate"] = {"axis": rotation_vector, "degrees": angle, "about": [0, 0, 0]}
        return handle


def build_person_rig() -> Rig:
    mesh = demo.build_figure_mesh()
    return Rig(mesh.vertices, mesh.faces, demo.BODY_CAPSULES | demo.ARM_CAPSULES, PERSON_PARENTS)


def build_deer_rig() -> Rig:
    capsules = {name: capsule for name, (_, capsule) in DEER_BONES.items()}
    parents = {name: parent for name, (parent, _) in DEER_BONES.items()}

    def compute_distances(points: np.ndarray) -> np.ndarray:
        return compute_smooth_union([capsule.compute_distance(points) for capsule in capsules.values()])

    bounds = np.array([[-0.3, -0.05, -0.95], [0.3, 1.5, 1.0]])
    mesh = extract_zero_set(compute_distances, bounds, 192)
    return Rig(mesh.vertices, mesh.faces, capsules, parents)
