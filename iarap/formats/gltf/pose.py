"""Applying a world-space deformation to a glTF asset, in the local coordinates of each mesh instance."""

from copy import deepcopy
from typing import NamedTuple

import numpy as np

from iarap.formats.attributes import (
    DIRECTION_TOLERANCE,
    JacobianFunction,
    compute_cofactor_matrices,
    transform_directions,
    transform_vectors,
)
from iarap.formats.errors import FileFormatError
from iarap.formats.gltf.asset import GltfAsset
from iarap.formats.gltf.replacement import AccessorReplacer
from iarap.formats.gltf.rig import update_joint_transforms
from iarap.formats.gltf.scene import DEFORMABLE_ATTRIBUTE_SIZES, GltfScene, PrimitiveGroup
from iarap.formats.gltf.validation import JsonObject
from iarap.formats.text.edits import MAX_RELATIVE_ROUNDING_ERROR
from iarap.geometry.arrays import CHUNK_SIZE, compute_norms
from iarap.geometry.bounds import compute_bbox_diagonal

BASE_TARGET_INDEX = -1  # stands for the primitive itself, as opposed to one of its morph targets


class AttributeKey(NamedTuple):
    """The attribute `name` of morph target `target_index`, or of the primitive for `BASE_TARGET_INDEX`."""

    target_index: int
    name: str

    def get_attribute_map(self, primitive: JsonObject) -> JsonObject:
        """Return the object in `primitive` that maps `name` to its accessor index."""
        if self.target_index == BASE_TARGET_INDEX:
            return primitive["attributes"]
        return primitive["targets"][self.target_index]


AttributeValues = dict[AttributeKey, np.ndarray]

_POSITION_KEY = AttributeKey(BASE_TARGET_INDEX, "POSITION")


def read_deformable_attributes(scene: GltfScene, group: PrimitiveGroup) -> AttributeValues:
    """Return the positions, normals and tangents of `group` and of its morph targets.

    Each array is float64 (N, 3), except for the base tangents (N, 4).
    """
    values = {}
    for target_index, accessors in enumerate([group.attributes, *group.morph_targets], BASE_TARGET_INDEX):
        for name, base_size in DEFORMABLE_ATTRIBUTE_SIZES.items():
            if name in accessors and name in group.attributes:
                size = base_size if target_index == BASE_TARGET_INDEX else 3
                values[AttributeKey(target_index, name)] = scene.read_attribute(group, accessors[name], size)
    return values


def _apply_jacobians(attributes: AttributeValues, chunk: slice, jacobians: np.ndarray) -> None:
    """Transform the rows `chunk` of normals, tangents and morph offsets in place by local `jacobians`.

    `jacobians` has shape (N, 3, 3). Normals and tangents keep their lengths, and their morph offsets are
    scaled by the same factor.
    """
    is_identity = np.abs(jacobians - np.eye(3)).max(axis=(1, 2), keepdims=True) < DIRECTION_TOLERANCE
    jacobians = np.where(is_identity, np.eye(3), jacobians)
    matrices_by_name = {
        "POSITION": jacobians,
        "NORMAL": compute_cofactor_matrices(jacobians),
        "TANGENT": jacobians,
    }
    for name, matrices in matrices_by_name.items():
        base_key = AttributeKey(BASE_TARGET_INDEX, name)
        offset_scales = np.ones((len(jacobians), 1))
        if name != "POSITION" and base_key in attributes:
            directions = attributes[base_key][chunk, :3]
            old_lengths = compute_norms(directions)
            new_lengths = compute_norms(transform_vectors(matrices, directions))
            offset_scales[:, 0] = np.where(new_lengths > 0, old_lengths / new_lengths, 1)
            directions[:] = transform_directions(matrices, directions)
        for key, offsets in attributes.items():
            if key.name == name and key != base_key:
                offsets[chunk] = offset_scales * transform_vectors(matrices, offsets[chunk])


def _multiply_matrices(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `left` (N, 3, 3) @ `right` (N or 1, 3, 3), as one 2D product if `right` has length 1."""
    if len(right) > 1:
        return left @ right
    return (left.reshape(-1, 3) @ right[0]).reshape(-1, 3, 3)


def deform_attributes(
    attributes: AttributeValues,
    rest_transforms: np.ndarray,
    posed_transforms: np.ndarray,
    rest: np.ndarray,
    posed: np.ndarray,
    jacobians: JacobianFunction,
) -> tuple[AttributeValues, float]:
    """Apply a world-space deformation to the local `attributes` of one primitive group.

    Args:
        attributes: The result of `read_deformable_attributes`.
        rest_transforms: The local-to-world transforms (N or 1, 3, 4) of the vertices in the input.
        posed_transforms: The transforms in the output. Pass `rest_transforms` itself if no node has moved.
        rest: The world-space rest positions (N, 3).
        posed: The world-space deformed positions (N, 3).
        jacobians: The Jacobian function of the deformation.

    Returns:
        The deformed attributes in float32, and the largest error of a world coordinate relative to `posed`.
    """
    deformed = {key: values.copy() for key, values in attributes.items()}
    local_positions = attributes[_POSITION_KEY]
    world_to_local = np.linalg.pinv(posed_transforms[..., :3])
    displacements = posed - rest
    if posed_transforms is not rest_transforms:
        transform_changes = posed_transforms - rest_transforms
        displacements -= (
            transform_vectors(transform_changes[..., :3], local_positions) + transform_changes[..., 3]
        )
        del transform_changes
    deformed[_POSITION_KEY] += transform_vectors(world_to_local, displacements)

    if len(deformed) > 1:
        for start in range(0, len(rest), CHUNK_SIZE):
            chunk = slice(start, start + CHUNK_SIZE)
            rows = chunk if len(rest_transforms) > 1 else slice(None)
            world_changes = _multiply_matrices(jacobians(rest[chunk]), rest_transforms[rows, :, :3])
            world_changes = world_changes - posed_transforms[rows, :, :3]
            local_jacobians = np.eye(3) + _multiply_matrices(world_changes.mT, world_to_local[rows].mT).mT
            _apply_jacobians(deformed, chunk, local_jacobians)

    stored = {key: values.astype("<f4") for key, values in deformed.items()}
    errors = (
        transform_vectors(posed_transforms[..., :3], stored[_POSITION_KEY] - local_positions) - displacements
    )
    return stored, float(np.abs(errors).max())


def copy_with_unique_meshes(scene: GltfScene) -> GltfAsset:
    """Return a copy of the asset of `scene` in which no two nodes use the same mesh."""
    try:
        document = deepcopy(scene.asset.document)
    except RecursionError:
        raise FileFormatError("the JSON is nested too deeply", "Remove the deeply nested values") from None
    asset = GltfAsset(document, list(scene.asset.buffers))
    used_meshes = set()
    for node_index in scene.list_mesh_nodes():
        node = asset.get_item("nodes", node_index)
        if node["mesh"] in used_meshes:
            node["mesh"] = asset.add_item("meshes", deepcopy(asset.get_item("meshes", node["mesh"])))
        used_meshes.add(node["mesh"])
    return asset


def _store_changed_attributes(
    replacer: AccessorReplacer, group: PrimitiveGroup, original: AttributeValues, deformed: AttributeValues
) -> None:
    """Write those `deformed` attributes of `group` that differ from the `original` ones in float32."""
    primitives = group.get_primitives(replacer.asset)
    for key, values in deformed.items():
        if values.tobytes() == original[key].astype("<f4").tobytes():
            continue
        old_index = key.get_attribute_map(primitives[0])[key.name]
        new_index = replacer.replace_values(old_index, values, len(primitives), attribute_name=key.name)
        for primitive in primitives:
            key.get_attribute_map(primitive)[key.name] = new_index


def deform_asset(
    scene: GltfScene, rest: np.ndarray, posed: np.ndarray, jacobians: JacobianFunction, notes: list[str]
) -> GltfAsset:
    """Return a deformed copy of `scene.asset`, with a separate mesh for each instance.

    Args:
        scene: The input scene.
        rest: Its world-space vertices (V, 3).
        posed: The world-space vertices (V, 3) of the result.
        jacobians: The Jacobian function of the deformation.
        notes: A list to which messages for the user are appended.
    """
    asset = copy_with_unique_meshes(scene)
    replacer = AccessorReplacer(asset)
    posed_scene = None
    if update_joint_transforms(scene, rest, posed, replacer):
        posed_scene = GltfScene(asset)
        notes.append("The joints were moved with the shape, and its animations start from the new pose.")
    max_error = 0.0
    for group in scene.primitive_groups:
        original = read_deformable_attributes(scene, group)
        rest_transforms = scene.compute_vertex_transforms(group)
        posed_transforms = rest_transforms
        if posed_scene is not None:
            posed_transforms = posed_scene.compute_vertex_transforms(group)
            if not np.isfinite(posed_transforms).all():
                raise FileFormatError(f"the posed vertex transforms of nodes[{group.node_index}] overflow")
        rows = group.vertex_slice
        deformed, error = deform_attributes(
            original, rest_transforms, posed_transforms, rest[rows], posed[rows], jacobians
        )
        max_error = max(max_error, error)
        _store_changed_attributes(replacer, group, original, deformed)
    if max_error > MAX_RELATIVE_ROUNDING_ERROR * compute_bbox_diagonal(posed) > 0:
        notes.append(
            f"Vertices are up to {max_error:.2g} from the pose, because glTF stores float32 coordinates "
            "relative to each node. Center the mesh on its node and remove any zero scale, or write PLY."
        )
    return asset
