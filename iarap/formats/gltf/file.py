"""The `ShapeFile` implementation for glTF 2.0 and GLB."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

import numpy as np

from iarap.formats.attributes import (
    JacobianFunction,
    compute_cofactor_matrices,
    convert_linear_to_srgb,
    transform_directions,
)
from iarap.formats.errors import check_coordinates, translate_format_errors
from iarap.formats.gltf.asset import load_asset, serialize_asset
from iarap.formats.gltf.builder import flip_v_coordinate
from iarap.formats.gltf.compression import decompress_asset
from iarap.formats.gltf.materials import build_material_assignment, read_base_color_uvs, validate_appearance
from iarap.formats.gltf.pose import deform_asset, read_deformable_attributes
from iarap.formats.gltf.rig import read_armature
from iarap.formats.gltf.scene import LINE_MODES, GltfScene, PrimitiveGroup, validate_scene
from iarap.formats.output_writer import OutputWriter
from iarap.formats.polygon_mesh import MeshAttribute, PolygonMesh, Polygons, ShapeFile
from iarap.formats.text.edits import ByteChunk
from iarap.geometry.mesh.core import Armature

_CONVERTED_ATTRIBUTES = {"POSITION", "NORMAL", "TEXCOORD_0", "COLOR_0"}


class _NodeFaceGroups(Mapping[str, np.ndarray]):
    """A lazy mapping from a node's name to the indices of the faces of that node and its descendants.

    `face_ranges` contains the face indices of each node of `scene` that has faces.
    """

    def __init__(self, scene: GltfScene, face_ranges: Mapping[int, list[range]]) -> None:
        self._scene = scene
        self._face_ranges = face_ranges
        nodes_with_faces = set(face_ranges)
        for node in reversed(scene.world_matrices):
            if node in nodes_with_faces and node in scene.parents:
                nodes_with_faces.add(scene.parents[node])
        self._nodes_by_name: dict[str, list[int]] = {}
        for node in sorted(nodes_with_faces):
            if name := scene.nodes[node].get("name"):
                self._nodes_by_name.setdefault(str(name), []).append(node)

    def __getitem__(self, name: str) -> np.ndarray:
        nodes = sorted(set(self._scene.collect_descendants(self._nodes_by_name[name])))
        ranges = [face_range for node in nodes for face_range in self._face_ranges.get(node, [])]
        return np.concatenate([np.arange(face_range.start, face_range.stop) for face_range in ranges])

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes_by_name)

    def __len__(self) -> int:
        return len(self._nodes_by_name)


def _read_faces(scene: GltfScene) -> tuple[np.ndarray, _NodeFaceGroups]:
    """Return the triangles (F, 3) of the default scene, and their indices by node name."""
    triangle_arrays = []
    face_ranges = defaultdict(list)
    face_count = 0
    for group in scene.get_default_scene_groups():
        triangles = scene.read_triangles(group)
        triangle_arrays.append(triangles)
        if len(triangles):
            face_ranges[group.node_index].append(range(face_count, face_count + len(triangles)))
            face_count += len(triangles)
    return np.concatenate(triangle_arrays), _NodeFaceGroups(scene, face_ranges)


def _read_world_normals(scene: GltfScene, group: PrimitiveGroup) -> np.ndarray:
    matrices = scene.compute_vertex_transforms(group)[..., :3]
    normal_matrices = compute_cofactor_matrices(matrices) * np.sign(np.linalg.det(matrices))[:, None, None]
    return transform_directions(normal_matrices, scene.read_attribute(group, group.attributes["NORMAL"], 3))


def _read_vertex_colors(scene: GltfScene, group: PrimitiveGroup) -> np.ndarray:
    return scene.read_attribute(group, group.attributes["COLOR_0"], 3, 4)


def _list_omitted_features(scene: GltfScene) -> list[str]:
    """Return the names of the features of `scene` that a `PolygonMesh` cannot represent."""
    groups = scene.primitive_groups
    has_normals = ["NORMAL" in group.attributes for group in groups]
    primitives = [
        primitive for node in scene.list_mesh_nodes() for primitive in scene.asset.get_primitives(node)
    ]
    is_present = {
        "animations": scene.asset.document.get("animations"),
        "skins": scene.asset.document.get("skins"),
        "cameras": scene.asset.document.get("cameras"),
        "the node hierarchy": len(scene.nodes) > 1,
        "morph targets": any(group.morph_targets for group in groups),
        "lines": any(primitive.get("mode") in LINE_MODES for primitive in primitives),
        "faces outside the default scene": len(scene.get_default_scene_groups()) < len(groups),
        "normals that only some meshes have": any(has_normals) and not all(has_normals),
    }
    for group in groups:
        is_present |= {name: True for name in group.attributes if name not in _CONVERTED_ATTRIBUTES}
    return [feature for feature in is_present if is_present[feature]]


class GltfFile(ShapeFile):
    """The glTF file `data` at `path`: the vertices of all nodes, and the faces of the default scene."""

    def __init__(self, path: Path, data: bytes) -> None:
        self.path = path
        asset = load_asset(path, data)
        self._codecs = decompress_asset(asset)
        validate_scene(asset)
        self.scene = GltfScene(asset)
        groups = self.scene.primitive_groups
        self.vertices = np.concatenate([np.empty((0, 3)), *map(self.scene.compute_world_positions, groups)])
        check_coordinates(self.vertices)
        self.faces, self._face_groups = _read_faces(self.scene)
        # Reject an invalid normal, tangent or morph target at load time, not after training.
        for group in groups:
            read_deformable_attributes(self.scene, group)

    @property
    def groups(self) -> Mapping[str, np.ndarray]:
        return self._face_groups

    @cached_property
    def armature(self) -> Armature | None:
        with translate_format_errors(self.path):
            return read_armature(self.scene)

    def _gather_attribute(
        self, name: str, read_values: Callable[[GltfScene, PrimitiveGroup], np.ndarray], default: list[float]
    ) -> np.ndarray | None:
        """Concatenate the attribute `name` of all primitive groups, calling `read_values` for each.

        Returns:
            The values (V, len(`default`)), with `default` for missing ones, or None if no group has any.
        """
        groups = [group for group in self.scene.primitive_groups if name in group.attributes]
        if not groups:
            return None
        values = np.tile(default, (len(self.vertices), 1))
        for group in groups:
            group_values = read_values(self.scene, group)
            values[group.vertex_slice, : group_values.shape[1]] = group_values
        return values

    def to_polygon_mesh(self) -> PolygonMesh:
        validate_appearance(self.scene.asset)
        normals = None
        if all("NORMAL" in group.attributes for group in self.scene.primitive_groups):
            normals = self._gather_attribute("NORMAL", _read_world_normals, [0.0] * 3)
        uvs = self._gather_attribute("TEXCOORD_0", read_base_color_uvs, [0.0] * 2)
        materials = build_material_assignment(self.scene)
        colors = self._gather_attribute("COLOR_0", _read_vertex_colors, [1.0] * 4)
        return PolygonMesh(
            self.vertices,
            Polygons.from_triangles(self.faces),
            normals=None if normals is None else MeshAttribute(normals),
            uvs=None if uvs is None else MeshAttribute(flip_v_coordinate(uvs)),
            vertex_colors=None if colors is None else convert_linear_to_srgb(colors),
            omitted_features=_list_omitted_features(self.scene),
            materials=materials,
        )

    def rewrite_geometry(
        self, posed: np.ndarray, jacobians: JacobianFunction, writer: OutputWriter
    ) -> Iterable[ByteChunk]:
        for codec in self._codecs:
            writer.notes.append(
                f"The input has {codec} compression. The output is uncompressed, so it is larger."
            )
        asset = deform_asset(self.scene, self.vertices, posed, jacobians, writer.notes)
        is_conversion = self.path.suffix.lower() != writer.path.suffix.lower()
        return serialize_asset(asset, writer, is_conversion=is_conversion)
