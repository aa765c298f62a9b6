"""Convert a trimesh object, with its colors, texture coordinates and material, to a `PolygonMesh`."""

from functools import partial
from typing import Any

import numpy as np

from iarap.formats.attributes import convert_linear_to_srgb, quantize_colors
from iarap.formats.output_writer import OutputWriter
from iarap.formats.polygon_mesh import Material, MaterialAssignment, MeshAttribute, PolygonMesh, Polygons
from iarap.geometry.mesh.core import EMPTY_FACES

_TEXTURE_ATTRIBUTES = {
    "base_color": "baseColorTexture",
    "normal": "normalTexture",
    "emissive": "emissiveTexture",
}
"""The attribute of trimesh's `PBRMaterial` for each key of `Material.textures`."""


def _extract_vertex_colors(mesh: Any) -> np.ndarray | None:
    """Return the vertex colors of `mesh` as uint8 sRGB (V, 3 or 4), or None if it has none."""
    if mesh.visual.kind in ("vertex", "face"):
        colors = np.asarray(mesh.visual.vertex_colors)
    elif mesh.visual.kind == "texture" and "color" in mesh.visual.vertex_attributes:
        colors = np.asarray(mesh.visual.vertex_attributes["color"])
    else:
        return None
    if colors.dtype.kind == "u":
        colors = colors / np.iinfo(colors.dtype).max
    is_linear = "from_gltf_primitive" in mesh.metadata  # trimesh does not convert glTF's colors to sRGB
    return convert_linear_to_srgb(colors) if is_linear else quantize_colors(colors)


def _convert_material(visual: Any, _writer: OutputWriter) -> dict[int, Material]:
    """Convert the single material of the `TextureVisuals` `visual` for a `MaterialAssignment`."""
    material = visual.material.to_pbr() if hasattr(visual.material, "to_pbr") else visual.material
    images = {key: getattr(material, attribute, None) for key, attribute in _TEXTURE_ATTRIBUTES.items()}
    textures = {key: image for key, image in images.items() if image}
    color_factor = getattr(material, "baseColorFactor", None)
    is_converted = material is not visual.material
    base_color = np.ones(4) if color_factor is None or is_converted else color_factor / 255
    return {0: Material(str(material.name or "material"), base_color.tolist(), textures=textures)}


def convert_trimesh(mesh: Any, vertices: np.ndarray) -> PolygonMesh:
    """Convert `mesh`, a `Trimesh` or `PointCloud`, replacing its positions by `vertices` (V, 3)."""
    if not hasattr(mesh, "faces"):
        colors = _extract_vertex_colors(mesh) if len(mesh.colors) else None
        return PolygonMesh(vertices, Polygons.from_triangles(EMPTY_FACES), vertex_colors=colors)

    visual = mesh.visual
    uvs = None
    materials = None
    if visual.kind == "texture":
        materials = MaterialAssignment(np.zeros(len(mesh.faces), int), partial(_convert_material, visual))
        if visual.uv is not None and len(visual.uv) == len(vertices):
            uvs = MeshAttribute(np.asarray(visual.uv)[:, :2])
    omitted_features = [f"vertex {name}" for name in mesh.vertex_attributes]
    omitted_features += [f"face {name}" for name in mesh.face_attributes]
    return PolygonMesh(
        vertices,
        Polygons.from_triangles(np.asarray(mesh.faces)),
        uvs=uvs,
        vertex_colors=_extract_vertex_colors(mesh),
        materials=materials,
        omitted_features=omitted_features,
        face_colors=np.asarray(visual.face_colors) if visual.kind == "face" else None,
    )
