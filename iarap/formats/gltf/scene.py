"""The world-space geometry of a glTF asset, as its node hierarchy, mesh instances and skins define it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from iarap.formats.attributes import transform_vectors
from iarap.formats.errors import MAX_FACES, MAX_VERTICES, FileFormatError, check_count, check_indices
from iarap.formats.gltf.asset import ACCESSOR_REFERENCE, GltfAsset, check_index_values
from iarap.formats.gltf.validation import (
    ANY,
    NUMBER,
    JsonObject,
    Predicate,
    Reference,
    Schema,
    build_validation_error,
    build_vector_schema,
    convert_to_float_array,
    validate_document,
)
from iarap.formats.polygon_mesh import triangulate_strip

MAX_PRIMITIVES = 1_000_000  # counting each instance

# Values of the `mode` of a primitive.
MODE_POINTS = 0
LINE_MODES = (1, 2, 3)
MODE_TRIANGLES = 4
MODE_TRIANGLE_STRIP = 5
MODE_TRIANGLE_FAN = 6

DEFORMABLE_ATTRIBUTE_SIZES = {"POSITION": 3, "NORMAL": 3, "TANGENT": 4}  # components of each


def has_rotation(node: JsonObject) -> bool:
    """Return whether `node` has a `rotation` member other than the all-zero quaternion."""
    return any(node.get("rotation", ()))


def _is_quaternion_or_zero(value: Any) -> bool:
    if not isinstance(value, list):
        return value == {}
    if not any(value):
        return True
    if len(value) != 4 or not all(map(NUMBER.is_valid, value)):
        return False
    quaternion = convert_to_float_array(value)
    return bool(quaternion @ quaternion > 0)


def _list_influence_attributes(attributes: JsonObject) -> list[tuple[str, str]]:
    """Return the names (`JOINTS_n`, `WEIGHTS_n`) for each consecutive `JOINTS_n` in `attributes`."""
    names: list[tuple[str, str]] = []
    while f"JOINTS_{len(names)}" in attributes:
        names.append((f"JOINTS_{len(names)}", f"WEIGHTS_{len(names)}"))
    return names


def _build_influences_schema(attributes: JsonObject, document: JsonObject) -> Schema:
    return {name: ACCESSOR_REFERENCE for names in _list_influence_attributes(attributes) for name in names}


def _build_targets_schema(primitive: JsonObject, document: JsonObject) -> Schema:
    if "targets" not in primitive:
        return ANY
    names = [name for name in DEFORMABLE_ATTRIBUTE_SIZES if name in primitive["attributes"]]
    return {"targets": [{f"{name}?": ACCESSOR_REFERENCE for name in names}]}


def _select_skin_schema(node: JsonObject, document: JsonObject) -> Schema:
    if "skin" not in node or "mesh" not in node:
        return ANY
    primitives = document["meshes"][node["mesh"]]["primitives"]
    is_skinned = any("JOINTS_0" in primitive["attributes"] for primitive in primitives)
    return _SKINNED_NODE_SCHEMA if is_skinned else ANY


def _select_default_scene_schema(root: JsonObject, document: JsonObject) -> Schema:
    if not root.get("scenes"):
        return ANY
    scene: Schema = {"nodes?": [_NODE_REFERENCE]}
    return {"scene": Reference("scenes", scene)} if "scene" in root else {"scenes": [scene]}


_NODE_REFERENCE = Reference("nodes")
_PRIMITIVE_SCHEMA: Schema = (
    {
        "attributes": {f"{name}?": ACCESSOR_REFERENCE for name in DEFORMABLE_ATTRIBUTE_SIZES},
        "indices?": ACCESSOR_REFERENCE,
    },
    _build_targets_schema,
)
SKIN_SCHEMA: Schema = {"joints": [_NODE_REFERENCE], "inverseBindMatrices?": ACCESSOR_REFERENCE}
_SKINNED_NODE_SCHEMA: Schema = {
    "skin": Reference("skins", (SKIN_SCHEMA, {"joints": Predicate("a non-empty array", bool)})),
    "mesh": Reference("meshes", {"primitives": [{"attributes": _build_influences_schema}]}),
}
# A transform may contain NaN if no vertex depends on it.
_MATRIX_SCHEMA: Schema = {"matrix": build_vector_schema(16, allow_nan=True)}
_TRS_SCHEMA: Schema = {
    "translation?": build_vector_schema(3, allow_scalar=True, allow_nan=True),
    "rotation?": Predicate("a quaternion of 4 finite numbers", _is_quaternion_or_zero),
    "scale?": build_vector_schema(3, allow_scalar=True, allow_nan=True),
}
_NODE_SCHEMA: Schema = (
    {"children?": [_NODE_REFERENCE], "mesh?": Reference("meshes", {"primitives": [_PRIMITIVE_SCHEMA]})},
    lambda node, document: _MATRIX_SCHEMA if "matrix" in node else _TRS_SCHEMA,
    _select_skin_schema,
)
_SCENE_SCHEMA: Schema = ({"nodes?": [_NODE_SCHEMA]}, _select_default_scene_schema)


def validate_scene(asset: GltfAsset) -> None:
    """Reject an uncompressed `asset` whose accessors, nodes, meshes or skins `GltfScene` cannot read."""
    asset.check_accessors()
    validate_document(asset.document, _SCENE_SCHEMA)


@dataclass
class PrimitiveGroup:
    """The primitives of one mesh instance that use the same vertices.

    Attributes:
        node_index: The node that instantiates the mesh.
        attributes: The accessor index of each vertex attribute.
        morph_targets: For each morph target, the accessor index of each of its attributes.
        vertex_slice: The range of these vertices among those of the whole scene.
        primitive_indices: The indices of the primitives in the mesh.
    """

    node_index: int
    attributes: JsonObject
    morph_targets: list[JsonObject]
    vertex_slice: slice
    primitive_indices: list[int] = field(default_factory=list)

    @property
    def vertex_count(self) -> int:
        return self.vertex_slice.stop - self.vertex_slice.start

    def get_primitives(self, asset: GltfAsset) -> list[JsonObject]:
        """Return the primitives of this group in `asset`, which may be a copy of the scene's asset."""
        mesh_primitives = asset.get_primitives(self.node_index)
        return [mesh_primitives[index] for index in self.primitive_indices]


def compute_local_matrix(node: JsonObject) -> np.ndarray:
    """Return the transform (4, 4) from the coordinates of `node` to those of its parent."""
    if "matrix" in node:
        return convert_to_float_array(node["matrix"]).reshape(4, 4).T
    matrix = np.eye(4)
    if has_rotation(node):
        from scipy.spatial.transform import Rotation

        matrix[:3, :3] = Rotation.from_quat(convert_to_float_array(node["rotation"])).as_matrix()
    matrix[:3, :3] *= convert_to_float_array(node.get("scale", 1))
    matrix[:3, 3] = convert_to_float_array(node.get("translation", 0))
    return matrix


def _triangulate_primitive(indices: np.ndarray, mode: Any) -> np.ndarray:
    """Return the triangles (F, 3) of a primitive with `indices` (N,). Points and lines have none."""
    if mode == MODE_TRIANGLES:
        return indices[: len(indices) // 3 * 3].reshape(-1, 3)
    if mode == MODE_TRIANGLE_STRIP:
        return triangulate_strip(indices)
    if mode == MODE_TRIANGLE_FAN and len(indices) >= 3:
        return np.column_stack([indices[1:-1], indices[2:], np.full_like(indices[2:], indices[0])])
    return np.empty((0, 3), np.int32)


class GltfScene:
    """The mesh instances of all nodes of `asset`, which must pass `validate_scene` if read from a file.

    Attributes:
        asset: The asset.
        nodes: The JSON object of each node.
        parents: The index of the parent of each node that has one.
        world_matrices: The local-to-world transform (4, 4) of each node, with parents before their children.
        primitive_groups: The non-empty primitive groups, in node order.
    """

    def __init__(self, asset: GltfAsset) -> None:
        self.asset = asset
        self.nodes: list[JsonObject] = asset.document.get("nodes", [])
        self.parents = self._find_parents()
        self.world_matrices = self._compute_world_matrices()
        self.primitive_groups = self._group_primitives()

    def _find_parents(self) -> dict[int, int]:
        parents: dict[int, int] = {}
        for index, node in enumerate(self.nodes):
            for child in node.get("children", []):
                if parents.setdefault(child, index) != index:
                    raise FileFormatError(
                        f"invalid glTF: nodes[{child}] has two parents, {parents[child]} and {index}"
                    )
        return parents

    def _compute_world_matrices(self) -> dict[int, np.ndarray]:
        matrices: dict[int, np.ndarray] = {}
        roots = [index for index in range(len(self.nodes)) if index not in self.parents]
        for index in self.collect_descendants(roots):
            parent_matrix = matrices[self.parents[index]] if index in self.parents else np.eye(4)
            matrices[index] = parent_matrix @ compute_local_matrix(self.nodes[index])
        if len(matrices) < len(self.nodes):
            index = min(self.parents.keys() - matrices.keys())
            raise FileFormatError(f"invalid glTF: the ancestors of nodes[{index}] form a cycle")
        return matrices

    def _group_primitives(self) -> list[PrimitiveGroup]:
        """Group the primitives of each mesh instance by the vertices that they use.

        The total counts are checked before any data is read, because instancing multiplies them.
        """
        asset = self.asset
        mesh_nodes = [index for index, node in enumerate(self.nodes) if "mesh" in node]
        primitive_count = sum(len(asset.get_primitives(node_index)) for node_index in mesh_nodes)
        check_count(primitive_count, MAX_PRIMITIVES, "primitives")
        groups: dict[tuple[int, str], PrimitiveGroup] = {}
        total_vertex_count = 0
        total_index_count = 0
        for node_index in mesh_nodes:
            for primitive_index, primitive in enumerate(asset.get_primitives(node_index)):
                attributes = primitive["attributes"]
                if "POSITION" not in attributes:
                    continue
                targets = primitive.get("targets", [])
                key = node_index, repr((sorted(attributes.items()), targets))
                if key not in groups:
                    start = total_vertex_count
                    total_vertex_count += asset.get_item("accessors", attributes["POSITION"])["count"]
                    groups[key] = PrimitiveGroup(
                        node_index, attributes, targets, slice(start, total_vertex_count)
                    )
                groups[key].primitive_indices.append(primitive_index)
                counted_accessor = primitive.get("indices", attributes["POSITION"])
                total_index_count += asset.get_item("accessors", counted_accessor)["count"]
                check_count(total_vertex_count, MAX_VERTICES, "vertices")
                check_count(total_index_count // 3, MAX_FACES, "triangles")
        return [group for group in groups.values() if group.vertex_count]

    def collect_descendants(self, roots: list[int]) -> list[int]:
        """Return the nodes `roots` and all their descendants, in breadth-first order."""
        queue = list(dict.fromkeys(roots))
        for index in queue:
            queue.extend(dict.fromkeys(self.nodes[index].get("children", [])))
        return queue

    def list_mesh_nodes(self) -> list[int]:
        """Return the indices of the nodes that have vertices, in ascending order."""
        return list(dict.fromkeys(group.node_index for group in self.primitive_groups))

    def get_default_scene_groups(self) -> list[PrimitiveGroup]:
        """Return the primitive groups in the default scene, or all `primitive_groups` if it has none."""
        document = self.asset.document
        scene = self.asset.get_item("scenes", document.get("scene", 0)) if document.get("scenes") else {}
        scene_nodes = set(self.collect_descendants(scene.get("nodes", [])))
        scene_groups = [group for group in self.primitive_groups if group.node_index in scene_nodes]
        return scene_groups or self.primitive_groups

    def read_attribute(
        self, group: PrimitiveGroup, accessor_index: int, *component_counts: int
    ) -> np.ndarray:
        """Read accessor `accessor_index` of `group` as float64 (N, C), with C in `component_counts`."""
        values = self.asset.read_accessor(accessor_index, *component_counts, count=group.vertex_count)
        return values.astype(np.float64)

    def is_skinned(self, group: PrimitiveGroup) -> bool:
        return "skin" in self.nodes[group.node_index] and "JOINTS_0" in group.attributes

    def get_skin(self, group: PrimitiveGroup) -> JsonObject:
        return self.asset.get_item("skins", self.nodes[group.node_index]["skin"])

    def read_inverse_bind_matrices(self, skin: JsonObject) -> np.ndarray:
        """Return the inverse bind matrices (J, 4, 4) of `skin`, or a single one (1, 4, 4) for all joints."""
        joint_count = len(skin["joints"])
        if "inverseBindMatrices" not in skin:
            return np.tile(np.eye(4), (joint_count, 1, 1))
        accessor_index = skin["inverseBindMatrices"]
        values = self.asset.read_accessor(accessor_index, 16)[:joint_count]
        if len(values) not in (1, joint_count):
            expected = f"at least the joint count {joint_count}"
            raise build_validation_error(f"accessors[{accessor_index}].count", expected, len(values))
        return values.reshape(-1, 4, 4).mT

    def iterate_joint_influences(self, group: PrimitiveGroup) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the joint indices (N,) and weights (N,) of each influence on a skinned `group`'s vertices.

        The indices refer to the skin's `joints`, and are 0 where the weight is 0.
        """
        joint_count = len(self.get_skin(group)["joints"])
        for joints_name, weights_name in _list_influence_attributes(group.attributes):
            joints_accessor = group.attributes[joints_name]
            joint_indices = self.read_attribute(group, joints_accessor, 4).astype(np.int64)
            weights = self.read_attribute(group, group.attributes[weights_name], 4)
            joint_indices = np.where(weights != 0, joint_indices, 0)
            check_index_values(joint_indices, joint_count, f"accessors[{joints_accessor}] ({joints_name})")
            yield from zip(joint_indices.T, weights.T, strict=True)

    def compute_vertex_transforms(self, group: PrimitiveGroup) -> np.ndarray:
        """Return the local-to-world transform (N, 3, 4) of each vertex of `group`; N is 1 without a skin.

        A skin overrides the transform of the node, except at vertices without weights.
        """
        node_transform = self.world_matrices[group.node_index][:3]
        if not self.is_skinned(group):
            return node_transform[None]
        skin = self.get_skin(group)
        joint_matrices = np.array([self.world_matrices[joint] for joint in skin["joints"]])
        skinning_matrices = joint_matrices @ self.read_inverse_bind_matrices(skin)
        weighted_sums = np.zeros((group.vertex_count, 3, 4))
        weight_sums = np.zeros((group.vertex_count, 1, 1))
        for joint_indices, weights in self.iterate_joint_influences(group):
            weighted_sums += weights[:, None, None] * skinning_matrices[joint_indices, :3]
            weight_sums += weights[:, None, None]
        return np.where(weight_sums > 0, weighted_sums / weight_sums, node_transform)

    def compute_world_positions(self, group: PrimitiveGroup) -> np.ndarray:
        """Return the world-space positions (N, 3) of the vertices of `group`."""
        transforms = self.compute_vertex_transforms(group)
        local_positions = self.asset.read_accessor(group.attributes["POSITION"], 3).astype(np.float64)
        return transform_vectors(transforms[..., :3], local_positions) + transforms[..., 3]

    def is_mirrored(self, group: PrimitiveGroup) -> bool:
        """Return whether the transform of the node of `group` reverses the winding of its triangles."""
        return bool(np.linalg.det(self.world_matrices[group.node_index][:3, :3]) < 0)

    def read_triangles(self, group: PrimitiveGroup) -> np.ndarray:
        """Return the counterclockwise triangles (F, 3) of `group`, as indices of the scene's vertices."""
        triangle_arrays = [np.empty((0, 3), np.int32)]
        for primitive in group.get_primitives(self.asset):
            if "indices" in primitive:
                indices = self.asset.read_accessor(primitive["indices"], 1)[:, 0].astype(np.int32)
            else:
                indices = np.arange(group.vertex_count, dtype=np.int32)
            check_indices(indices, group.vertex_count)
            triangle_arrays.append(_triangulate_primitive(indices, primitive.get("mode", MODE_TRIANGLES)))
        faces = np.concatenate(triangle_arrays) + group.vertex_slice.start
        return faces[:, ::-1] if self.is_mirrored(group) else faces
