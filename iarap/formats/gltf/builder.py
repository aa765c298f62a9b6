"""Building a new glTF asset from a `PolygonMesh`."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from iarap.formats.attributes import convert_srgb_to_linear, index_unique_pairs
from iarap.formats.gltf.asset import GltfAsset, serialize_asset
from iarap.formats.gltf.materials import add_materials
from iarap.formats.gltf.scene import MODE_POINTS, MODE_TRIANGLES
from iarap.formats.gltf.validation import JsonObject
from iarap.formats.output_writer import OutputWriter
from iarap.formats.polygon_mesh import PolygonMesh
from iarap.formats.text.edits import ByteChunk, is_float32_sufficient
from iarap.geometry.arrays import normalize_rows


class _SplitMesh(NamedTuple):
    """A triangle mesh with at most one normal and one UV for each of its N vertices."""

    source_indices: np.ndarray  # (N,) the vertex of the source mesh that each one is a copy of
    faces: np.ndarray  # (F, 3)
    normals: np.ndarray | None  # (N, 3)
    uvs: np.ndarray | None  # (N, 2)


def flip_v_coordinate(uvs: np.ndarray) -> np.ndarray:
    """Convert `uvs` (N, 2) between glTF, where v = 0 is the top of an image, and v = 0 at the bottom."""
    return np.column_stack([uvs[:, 0], 1 - uvs[:, 1]])


def _select_rows(values: np.ndarray | None, selection: np.ndarray) -> np.ndarray | None:
    return None if values is None else values[selection]


def _split_seams(mesh: PolygonMesh) -> _SplitMesh:
    """Triangulate `mesh`, appending a copy of a vertex for each additional normal or UV that it has."""
    source_indices = np.arange(len(mesh.vertices))
    corners = mesh.polygons.corners
    vertex_attributes: list[np.ndarray | None] = []
    for attribute in (mesh.normals, mesh.uvs):
        if attribute is None or attribute.corner_indices is None:
            vertex_attributes.append(attribute.values[source_indices] if attribute else None)
            continue
        unique_values, inverse = np.unique(attribute.values, axis=0, return_inverse=True)
        vertex_indices, value_indices, corners = index_unique_pairs(
            corners, inverse.ravel()[attribute.corner_indices], len(source_indices)
        )
        source_indices = source_indices[vertex_indices]
        vertex_attributes = [_select_rows(values, vertex_indices) for values in vertex_attributes]
        vertex_attributes.append(unique_values[value_indices])
    normals, uvs = vertex_attributes
    return _SplitMesh(source_indices, mesh.polygons.triangulate_faces(mesh.vertices, corners), normals, uvs)


def _remove_missing_points(mesh: PolygonMesh, split_mesh: _SplitMesh, writer: OutputWriter) -> _SplitMesh:
    """Return `split_mesh` without the vertices whose position in `mesh` is not finite."""
    is_finite = np.isfinite(mesh.vertices).all(axis=1)[split_mesh.source_indices]
    if is_finite.all():
        return split_mesh
    writer.record_data_loss("missing points")
    new_indices = is_finite.cumsum() - 1
    return _SplitMesh(
        split_mesh.source_indices[is_finite],
        new_indices[split_mesh.faces],
        _select_rows(split_mesh.normals, is_finite),
        _select_rows(split_mesh.uvs, is_finite),
    )


def _add_vertex_attributes(
    asset: GltfAsset, positions: np.ndarray, mesh: PolygonMesh, split_mesh: _SplitMesh, writer: OutputWriter
) -> JsonObject:
    """Add accessors to `asset` for `positions` (N, 3) and the other vertex attributes of `split_mesh`.

    Returns:
        The accessor index for each attribute name.
    """
    attributes = {"POSITION": asset.add_accessor(positions.astype("<f4"), set_bounds=True)}
    if split_mesh.normals is not None:
        if (np.linalg.norm(split_mesh.normals, axis=1) > 0).all():
            attributes["NORMAL"] = asset.add_accessor(normalize_rows(split_mesh.normals).astype("<f4"))
        else:
            writer.record_data_loss("normals (some are zero or missing)")
    if split_mesh.uvs is not None:
        attributes["TEXCOORD_0"] = asset.add_accessor(flip_v_coordinate(split_mesh.uvs).astype("<f4"))
    if mesh.vertex_colors is not None:
        alpha_padding = ((0, 0), (0, 4 - mesh.vertex_colors.shape[1]))
        colors = np.pad(mesh.vertex_colors[split_mesh.source_indices], alpha_padding, constant_values=255)
        attributes["COLOR_0"] = asset.add_accessor(convert_srgb_to_linear(colors))
    return attributes


def _split_faces_by_material(
    asset: GltfAsset, mesh: PolygonMesh, faces: np.ndarray, writer: OutputWriter
) -> Iterator[tuple[int | None, np.ndarray]]:
    """Add the materials of `mesh` to `asset`, and partition its triangles `faces` (F, 3) by material.

    Yields:
        The index of a material in `asset`, or None, and the triangles that use it.
    """
    if not mesh.materials:
        if len(faces):
            yield None, faces
        return
    asset_indices = add_materials(asset, mesh.materials.read_materials(writer), mesh.uvs is not None, writer)
    face_materials = np.repeat(mesh.materials.material_indices, mesh.polygons.count_triangles())
    used_materials, face_counts = np.unique(face_materials, return_counts=True)
    face_arrays = np.split(faces[np.argsort(face_materials, kind="stable")], face_counts.cumsum())
    for material_index, material_faces in zip(used_materials.tolist(), face_arrays, strict=False):
        yield asset_indices.get(material_index), material_faces


def _create_empty_asset(node: JsonObject) -> GltfAsset:
    """Return an asset with an empty embedded buffer, and one scene that contains only `node`."""
    document = {
        "asset": {"version": "2.0", "generator": "iarap"},
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [node],
        "buffers": [{"uri": "data:"}],
    }
    return GltfAsset(document, [b""])


def build_asset(mesh: PolygonMesh, writer: OutputWriter) -> tuple[GltfAsset, np.ndarray]:
    """Convert `mesh` to a glTF asset, and record the omitted features in `writer`.

    If float32 world coordinates would lose precision, positions are relative to the node's translation.

    Returns:
        The asset, and for each of its vertices the index (N,) of the corresponding vertex of `mesh`.
    """
    split_mesh = _split_seams(mesh)
    writer.record_data_loss("polygons (they are triangulated)", not mesh.polygons.has_only_triangles)
    added_count = len(split_mesh.source_indices) - len(mesh.vertices)
    if added_count:
        writer.notes.append(f"{added_count:,} vertices were added on seams and hard edges, as glTF requires.")
    split_mesh = _remove_missing_points(mesh, split_mesh, writer)

    node: JsonObject = {"mesh": 0}
    positions = mesh.vertices[split_mesh.source_indices]
    if not is_float32_sufficient(positions):
        node["translation"] = positions.mean(axis=0).tolist()
        positions -= node["translation"]
    asset = _create_empty_asset(node)
    attributes = _add_vertex_attributes(asset, positions, mesh, split_mesh, writer)

    primitives: list[JsonObject] = []
    if not len(split_mesh.faces):
        primitives.append({"attributes": attributes, "mode": MODE_POINTS})
    for material_index, faces in _split_faces_by_material(asset, mesh, split_mesh.faces, writer):
        indices_accessor = asset.add_accessor(faces.reshape(-1, 1).astype("<u4"))
        primitive = {"attributes": dict(attributes), "mode": MODE_TRIANGLES, "indices": indices_accessor}
        if material_index is not None:
            primitive["material"] = material_index
        primitives.append(primitive)
    asset.add_item("meshes", {"primitives": primitives})
    return asset, split_mesh.source_indices


def encode_gltf(mesh: PolygonMesh, writer: OutputWriter) -> Iterable[ByteChunk]:
    """Return `mesh` as the content of a `.gltf` or `.glb` file, according to the suffix of `writer.path`."""
    asset = build_asset(mesh, writer)[0]
    return serialize_asset(asset, writer, is_conversion=True)
