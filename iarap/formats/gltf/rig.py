"""The rig of a glTF asset: reading its skeleton and skin weights, and moving its joints to a new pose."""

from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from iarap.formats.errors import FileFormatError
from iarap.formats.gltf.asset import ACCESSOR_REFERENCE, GltfAsset
from iarap.formats.gltf.replacement import AccessorReplacer
from iarap.formats.gltf.scene import SKIN_SCHEMA, GltfScene, compute_local_matrix, has_rotation
from iarap.formats.gltf.validation import (
    ANY,
    UNRESOLVED_INDEX,
    JsonObject,
    Schema,
    convert_to_float_array,
    validate_document,
)
from iarap.geometry.arrays import compute_norms, normalize_rows, subsample_rows
from iarap.geometry.bounds import compute_bbox_diagonal
from iarap.geometry.mesh.core import Armature

if TYPE_CHECKING:
    from scipy.sparse import csr_array


MAX_FIT_VERTICES_PER_JOINT = 20_000
JOINT_MOTION_TOLERANCE = 1e-6  # in radians for rotations, and in bounding box diagonals for translations

_NO_NODE = -1
_ROTATION_PRIOR_WEIGHT = 1e-9  # relative to the largest entry of the covariance matrix
_TINY = 1e-300  # keeps a denominator or a weight positive

_ARMATURE_SCHEMA: Schema = {"skins?": [{"joints": [UNRESOLVED_INDEX]}]}
# `AccessorReplacer` validates the sampler index of each channel.
_RIG_SCHEMA: Schema = {
    "skins?": [SKIN_SCHEMA],
    "animations?": [{"channels": [{"target": {"path": ANY, "node?": UNRESOLVED_INDEX}}]}],
}
_KEYFRAMES_SCHEMA: Schema = {"animations?": [{"samplers?": [{"output": ACCESSOR_REFERENCE}]}]}


def _find_joints(document: JsonObject) -> set[int]:
    return {joint for skin in document.get("skins", []) for joint in skin["joints"]}


def _find_rotated_nodes(document: JsonObject) -> set[int]:
    """Return the nodes of `document` whose rotation is the target of an animation channel."""
    animations = document.get("animations", [])
    targets = [channel["target"] for animation in animations for channel in animation["channels"]]
    return {target["node"] for target in targets if target["path"] == "rotation" and "node" in target}


def _find_nearest_bones(scene: GltfScene, bones: set[int]) -> dict[int, int]:
    """Map each node of `scene` to its nearest ancestor in `bones`, including itself, or to `_NO_NODE`."""
    nearest_bones: dict[int, int] = {}
    for node in scene.world_matrices:
        parent = scene.parents.get(node, _NO_NODE)
        nearest_bones[node] = node if node in bones else nearest_bones.get(parent, _NO_NODE)
    return nearest_bones


def collect_node_weights(scene: GltfScene, bones: set[int]) -> csr_array:
    """Return the weight (V, nodes) of each node of `scene` on each vertex.

    A mesh without a skin is bound to its nearest ancestor among the nodes in `bones`.
    """
    from scipy.sparse import csr_array  # not at the top: reading a file without a skin must not load SciPy

    nearest_bones = _find_nearest_bones(scene, bones)
    entries = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    for group in scene.primitive_groups:
        rows = np.arange(group.vertex_slice.start, group.vertex_slice.stop)
        bone = nearest_bones[group.node_index]
        if scene.is_skinned(group):
            joints = np.array(scene.get_skin(group)["joints"])
            for joint_indices, weights in scene.iterate_joint_influences(group):
                is_used = weights > 0
                entries.append((rows[is_used], joints[joint_indices[is_used]], weights[is_used]))
        elif bone != _NO_NODE:
            entries.append((rows, np.full(group.vertex_count, bone), np.ones(group.vertex_count)))
    rows, columns, values = map(np.concatenate, zip(*entries, strict=True))
    vertex_count = sum(group.vertex_count for group in scene.primitive_groups)
    return csr_array((values, (rows, columns)), (vertex_count, len(scene.nodes)))


def read_armature(scene: GltfScene) -> Armature | None:
    """Return the joints of all skins in `scene` as one world-space armature, or None if it has no skin."""
    validate_document(scene.asset.document, _ARMATURE_SCHEMA)
    joints = _find_joints(scene.asset.document)
    nodes = [node for node in scene.world_matrices if node in joints]
    if not nodes:
        return None
    bone_indices = {node: index for index, node in enumerate(nodes)}
    nearest_bones = _find_nearest_bones(scene, joints)
    parent_nodes = [nearest_bones.get(scene.parents.get(node, _NO_NODE), _NO_NODE) for node in nodes]
    weights = collect_node_weights(scene, joints)[:, nodes]
    weights.data /= weights.sum(1).repeat(np.diff(weights.indptr))
    return Armature(
        names=[str(scene.nodes[node].get("name", f"node {node}")) for node in nodes],
        heads=np.array([scene.world_matrices[node][:3, 3] for node in nodes]),
        parents=np.array([bone_indices.get(node, -1) for node in parent_nodes]),
        weights=weights,
    )


class _TransformChange(NamedTuple):
    """A change of the local transform of a node, in the coordinates of its parent."""

    rotation: np.ndarray  # (3, 3), applied after the rotation of the node
    translation: np.ndarray  # (3,), added to the translation of the node


class _JointFitter:
    """Fits the transforms of joints and animated nodes to the deformation of the vertices that they move.

    The rotation of a node is fitted to the vertices that it influences. The position of a joint is the mean
    of the positions predicted by its vertices and by those of its parent. A node that influences no vertices
    inherits its parent's rotation, and is positioned by the vertices of its nearest descendant with vertices.

    Args:
        scene: The input scene.
        joints: The nodes that are joints of a skin.
        rotated_nodes: The nodes that an animation rotates.
        rest: The world-space rest positions (V, 3).
        posed: The world-space deformed positions (V, 3).

    Attributes:
        changes: The change of each node that moves, among those that `fit_node` has visited.
        world_matrices: The new world matrix (4, 4) of each visited node.
    """

    def __init__(
        self, scene: GltfScene, joints: set[int], rotated_nodes: set[int], rest: np.ndarray, posed: np.ndarray
    ) -> None:
        self._scene = scene
        self._joints = joints
        self._fitted_nodes = joints | rotated_nodes
        self._rest = rest
        self._posed = posed
        self._diagonal = compute_bbox_diagonal(rest)
        self._influences = self._sample_influences()
        self._inherited_influences = self._propagate_influences()
        self._world_rotations = {_NO_NODE: np.eye(3)}  # from the rest pose to the new pose
        self.world_matrices = {_NO_NODE: np.eye(4)}
        self.changes: dict[int, _TransformChange] = {}

    def _sample_influences(self) -> dict[int, np.ndarray]:
        """Return a sample (N, 2) of vertex indices and weights for each node that moves vertices."""
        weights = collect_node_weights(self._scene, self._fitted_nodes).tocsc()
        columns = np.split(np.c_[weights.indices, weights.data], weights.indptr[1:-1])
        return {
            node: subsample_rows(entries, MAX_FIT_VERTICES_PER_JOINT)
            for node, entries in enumerate(columns)
            if len(entries)
        }

    def _propagate_influences(self) -> dict[int, np.ndarray]:
        """Return a copy of `_influences` in which ancestors without an entry inherit that of a descendant."""
        influences = dict(self._influences)
        for node in reversed(self._scene.world_matrices):
            parent = self._scene.parents.get(node)
            if node in influences and parent is not None and parent not in self._influences:
                influences[parent] = influences[node]
        return influences

    def _fit_rigid_motion(
        self, influences: np.ndarray, point: np.ndarray, prior_rotation: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Fit a rigid motion to the vertices in `influences` (N, 2), weighted by proximity to `point` (3,).

        `prior_rotation` (3, 3) determines the degrees of freedom that the vertices leave unconstrained.

        Returns:
            The rotation (3, 3), and the position (3,) to which the motion maps `point`.
        """
        from iarap.geometry.transforms.rigid import fit_rotations

        vertex_indices = influences[:, 0].astype(int)
        sources = self._rest[vertex_indices]
        targets = self._posed[vertex_indices]
        squared_distances = compute_norms(sources - point) ** 2
        weights = influences[:, 1] ** 4 / (squared_distances + np.median(squared_distances) + _TINY)
        source_centroid = np.average(sources, 0, weights)
        target_centroid = np.average(targets, 0, weights)
        covariance = ((targets - target_centroid).T * weights) @ (sources - source_centroid)
        prior_weight = _ROTATION_PRIOR_WEIGHT * np.abs(covariance).max() + _TINY
        rotation = fit_rotations(covariance + prior_weight * prior_rotation)
        return rotation, target_centroid + rotation @ (point - source_centroid)

    def _fit_world_motion(self, node: int, parent: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the world-space rotation (3, 3) of `node` from its rest pose, and its new origin (3,)."""
        rest_origin = self._scene.world_matrices[node][:3, 3]
        parent_rotation = self._world_rotations[parent]
        rotation, origin = self._fit_rigid_motion(
            self._inherited_influences[node], rest_origin, parent_rotation
        )
        if node in self._joints and parent in self._influences:
            _, parent_estimate = self._fit_rigid_motion(
                self._influences[parent], rest_origin, parent_rotation
            )
            origin = (origin + parent_estimate) / 2
        return rotation if node in self._influences else parent_rotation, origin

    def fit_node(self, node: int) -> None:
        """Compute `changes[node]` and `world_matrices[node]`. The parent of `node` must be fitted first."""
        from iarap.geometry.transforms.rigid import fit_rotations

        parent = self._scene.parents.get(node, _NO_NODE)
        parent_matrix = self.world_matrices[parent]
        rest_matrix = self._scene.world_matrices[node]
        local_matrix = compute_local_matrix(self._scene.nodes[node])
        world_rotation = self._world_rotations[parent]
        if node in self._fitted_nodes and node in self._inherited_influences and np.linalg.det(rest_matrix):
            world_rotation, origin = self._fit_world_motion(node, parent)
            world_target = np.c_[world_rotation @ rest_matrix[:3, :3], origin - parent_matrix[:3, 3]]
            local_target = np.linalg.solve(parent_matrix[:3, :3], world_target)
            rotation = fit_rotations(local_target[:, :3] @ np.linalg.inv(local_matrix[:3, :3]))
            translation = local_target[:, 3] - local_matrix[:3, 3]
            angle = np.abs(rotation - np.eye(3)).max()
            relative_distance = compute_norms(parent_matrix[:3, :3] @ translation) / self._diagonal
            if max(angle, relative_distance) > JOINT_MOTION_TOLERANCE:
                self.changes[node] = _TransformChange(rotation, translation)
                local_matrix[:3] = np.c_[rotation @ local_matrix[:3, :3], local_target[:, 3]]
        self._world_rotations[node] = world_rotation
        self.world_matrices[node] = parent_matrix @ local_matrix


def _rotate_quaternions(rotation: np.ndarray, quaternions: np.ndarray) -> np.ndarray:
    """Left-multiply scalar-last `quaternions` (..., 4) by `rotation` (3, 3).

    The operation is linear, so it also applies to the tangents of a cubic spline.
    """
    from scipy.spatial.transform import Rotation

    x, y, z, w = Rotation.from_matrix(rotation).as_quat(canonical=True)
    return quaternions @ np.array([[w, z, -y, -x], [-z, w, x, -y], [y, -x, w, -z], [x, y, z, w]])


def _update_node_transform(node: JsonObject, change: _TransformChange) -> None:
    if "matrix" in node:
        matrix = compute_local_matrix(node)
        matrix[:3] = np.c_[change.rotation @ matrix[:3, :3], matrix[:3, 3] + change.translation]
        node["matrix"] = matrix.T.ravel().tolist()
        return
    quaternion = convert_to_float_array(node["rotation"] if has_rotation(node) else [0, 0, 0, 1])
    quaternion = _rotate_quaternions(change.rotation, quaternion)
    node["rotation"] = (quaternion / compute_norms(quaternion)).tolist()
    node["translation"] = (convert_to_float_array(node.get("translation", 0)) + change.translation).tolist()


def _transform_keyframes(
    asset: GltfAsset, sampler: JsonObject, path: str, change: _TransformChange
) -> np.ndarray:
    """Return the float32 output of `sampler` with `change` applied. `path` is rotation or translation."""
    component_count = 4 if path == "rotation" else 3
    keyframes = asset.read_accessor(sampler["output"], component_count).astype(np.float64)
    # A cubic spline stores an in-tangent, a value and an out-tangent for each keyframe.
    value_rows = slice(1, None, 3) if sampler.get("interpolation") == "CUBICSPLINE" else slice(None)
    if path == "rotation":
        keyframes = _rotate_quaternions(change.rotation, keyframes)
        keyframes[value_rows] = normalize_rows(keyframes[value_rows])
    else:
        keyframes[value_rows] += change.translation
    return keyframes.astype("<f4")


def _retarget_animation(
    animation: JsonObject, changes: dict[int, _TransformChange], replacer: AccessorReplacer
) -> None:
    """Apply `changes` to the keyframes of `animation`, preserving its motion relative to the rest pose."""
    channel_counts = Counter(channel["sampler"] for channel in animation["channels"])
    for channel in animation["channels"]:
        change = changes.get(channel["target"].get("node"))
        path = channel["target"]["path"]
        if change is None or path not in ("rotation", "translation"):
            continue
        sampler = animation["samplers"][channel["sampler"]]
        if channel_counts[channel["sampler"]] > 1:
            channel_counts[channel["sampler"]] -= 1
            channel["sampler"] = len(animation["samplers"])
            sampler = dict(sampler)
            animation["samplers"].append(sampler)
        keyframes = _transform_keyframes(replacer.asset, sampler, path, change)
        sampler["output"] = replacer.replace_values(sampler["output"], keyframes)


def _compute_inverse_bind_matrices(
    scene: GltfScene, skin: JsonObject, world_matrices: dict[int, np.ndarray]
) -> np.ndarray:
    """Return inverse bind matrices (J, 4, 4) of `skin` that cancel the joints' motion to `world_matrices`."""
    old_matrices = np.array([scene.world_matrices[joint] for joint in skin["joints"]])
    new_matrices = np.array([world_matrices[joint] for joint in skin["joints"]])
    matrices = scene.read_inverse_bind_matrices(skin)
    matrices = matrices + np.linalg.pinv(new_matrices) @ (old_matrices - new_matrices) @ matrices
    matrices[:, 3] = 0, 0, 0, 1
    return matrices


def update_joint_transforms(
    scene: GltfScene, rest: np.ndarray, posed: np.ndarray, replacer: AccessorReplacer
) -> bool:
    """Fit the transforms of the joints and animated nodes of `scene` to the motion from `rest` to `posed`.

    Animations then play relative to the deformed pose. The new inverse bind matrices cancel the motion of the
    joints, so the skinning transforms are unchanged.

    Args:
        scene: The input scene.
        rest: Its world-space vertices (V, 3).
        posed: The deformed vertices (V, 3).
        replacer: The replacer of a copy of the scene's asset. That copy is modified.

    Returns:
        Whether any node moved.
    """
    asset = replacer.asset
    validate_document(asset.document, _RIG_SCHEMA)
    joints = _find_joints(asset.document)
    rotated_nodes = _find_rotated_nodes(asset.document)
    if not joints and not rotated_nodes:
        return False
    fitter = _JointFitter(scene, joints, rotated_nodes, rest, posed)
    for node in scene.world_matrices:
        try:
            fitter.fit_node(node)
        except np.linalg.LinAlgError, ZeroDivisionError:  # `np.average` raises the latter for zero weights.
            raise FileFormatError(
                f"nodes[{node}] cannot be fitted to the pose: its transform or its skin weights are "
                "degenerate or not finite"
            ) from None
    if not fitter.changes:
        return False
    validate_document(asset.document, _KEYFRAMES_SCHEMA)
    for node, change in fitter.changes.items():
        _update_node_transform(asset.get_item("nodes", node), change)
    for animation in asset.document.get("animations", []):
        _retarget_animation(animation, fitter.changes, replacer)
    for index, skin in enumerate(asset.document.get("skins", [])):
        if not skin["joints"]:
            continue
        for joint in skin["joints"]:
            if not np.isfinite(fitter.world_matrices[joint]).all():
                raise FileFormatError(
                    f"skins[{index}]: the transform of the joint nodes[{joint}] is not finite"
                )
        matrices = _compute_inverse_bind_matrices(scene, skin, fitter.world_matrices)
        values = matrices.mT.reshape(-1, 16).astype("<f4")
        skin["inverseBindMatrices"] = asset.add_accessor(values, set_buffer_target=False)
    return True
