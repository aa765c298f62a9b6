"""Conversion between glTF materials and `Material`. Only the base color and its texture are read."""

import io
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from iarap.formats.gltf.asset import (
    ACCESSOR_REFERENCE,
    BYTE_RANGE_SCHEMA,
    GltfAsset,
    decode_data_uri,
    decode_uri,
    encode_uri,
)
from iarap.formats.gltf.scene import GltfScene, PrimitiveGroup
from iarap.formats.gltf.validation import (
    ANY,
    NUMBER,
    STRING,
    Integer,
    JsonObject,
    Reference,
    Schema,
    allow_empty_values,
    build_vector_schema,
    convert_to_float_array,
    validate_document,
)
from iarap.formats.output_writer import OutputWriter, resolve_file_reference
from iarap.formats.polygon_mesh import Material, MaterialAssignment

_CORE_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")  # the only formats that every viewer supports
_SPECULAR_GLOSSINESS = "KHR_materials_pbrSpecularGlossiness"
_NO_MATERIAL = -1

# Keys of `Material.textures`.
_COLOR_ROLE = "base_color"
_NORMAL_ROLE = "normal"
_EMISSIVE_ROLE = "emissive"


def _get_base_color(material: JsonObject) -> tuple[list[float], JsonObject]:
    """Return the RGBA base color of `material`, and its texture info, which is empty without a texture."""
    legacy_pbr = material.get("extensions", {}).get(_SPECULAR_GLOSSINESS)
    if legacy_pbr:
        return legacy_pbr.get("diffuseFactor", [1] * 4), legacy_pbr.get("diffuseTexture") or {}
    pbr = material.get("pbrMetallicRoughness", {})
    return pbr.get("baseColorFactor", [1] * 4), pbr.get("baseColorTexture") or {}


def _get_uv_mapping(primitive: JsonObject, document: JsonObject) -> tuple[str, JsonObject]:
    """Return the name of the UV attribute of the base color texture of `primitive`, and its UV transform."""
    if "material" not in primitive:
        return "TEXCOORD_0", {}
    _, texture_info = _get_base_color(document["materials"][primitive["material"]])
    transform = texture_info.get("extensions", {}).get("KHR_texture_transform", {})
    name = f"TEXCOORD_{transform.get('texCoord', texture_info.get('texCoord', 0))}"
    return name if name in primitive["attributes"] else "TEXCOORD_0", transform


def _build_material_schema(color: Schema, texture_info: Schema) -> Schema:
    """Return the schema of a material whose base color matches `color` and `texture_info`."""
    legacy_pbr: Schema = {"diffuseFactor?": color, "diffuseTexture?": allow_empty_values(texture_info)}
    pbr: Schema = {"baseColorFactor?": color, "baseColorTexture?": allow_empty_values(texture_info)}
    return (
        {"extensions?": {f"{_SPECULAR_GLOSSINESS}?": allow_empty_values(legacy_pbr)}},
        lambda material, document: (
            ANY
            if material.get("extensions", {}).get(_SPECULAR_GLOSSINESS)
            else {"pbrMetallicRoughness?": pbr}
        ),
    )


def _build_uv_attribute_schema(primitive: JsonObject, document: JsonObject) -> Schema:
    name, _ = _get_uv_mapping(primitive, document)
    return {"attributes": {f"{name}!": ACCESSOR_REFERENCE}}


_UV_TRANSFORM_SCHEMA: Schema = {
    "offset?": build_vector_schema(2, allow_scalar=True),
    "rotation?": NUMBER,
    "scale?": build_vector_schema(2, allow_scalar=True),
}
_UV_MATERIAL_SCHEMA = _build_material_schema(
    ANY, {"extensions?": {"KHR_texture_transform?": _UV_TRANSFORM_SCHEMA}}
)
_UV_PRIMITIVE_SCHEMA: Schema = (
    {"material?": Reference("materials", _UV_MATERIAL_SCHEMA)},
    _build_uv_attribute_schema,
)
_PRIMITIVE_SCHEMA: Schema = (
    {"attributes": {"COLOR_0?": ACCESSOR_REFERENCE}, "material?": Integer("an index", minimum=_NO_MATERIAL)},
    lambda primitive, document: _UV_PRIMITIVE_SCHEMA if "TEXCOORD_0" in primitive["attributes"] else ANY,
)
_APPEARANCE_SCHEMA: Schema = {"nodes": [{"mesh?": Reference("meshes", {"primitives": [_PRIMITIVE_SCHEMA]})}]}

_IMAGE_SCHEMA: Schema = (
    {"uri?": allow_empty_values(STRING)},
    lambda image, document: (
        ANY if image.get("uri") else {"bufferView": Reference("bufferViews", BYTE_RANGE_SCHEMA)}
    ),
)
_SOURCE_SCHEMA: Schema = {
    "source?": lambda index, document: ANY if index is None else Reference("images", _IMAGE_SCHEMA)
}
_TEXTURE_SCHEMA: Schema = (
    _SOURCE_SCHEMA,
    lambda texture, document: (
        ANY if "source" in texture else {"extensions?": {"EXT_texture_webp?": _SOURCE_SCHEMA}}
    ),
)
_MATERIALS_SCHEMA: Schema = {
    "materials": [
        _build_material_schema(
            build_vector_schema(4, allow_nan=True), {"index": Reference("textures", _TEXTURE_SCHEMA)}
        )
    ]
}


def validate_appearance(asset: GltfAsset) -> None:
    """Reject `asset` if the vertex colors, UVs or material indices of its mesh instances are invalid.

    `build_material_assignment` and `read_base_color_uvs` require this check.
    """
    validate_document(asset.document, _APPEARANCE_SCHEMA)


def _read_texture_image(asset: GltfAsset, writer: OutputWriter, texture_index: int) -> Any:
    """Return texture `texture_index` as a Pillow image or file name, or None if absent or unreadable."""
    from PIL import Image

    texture = asset.get_item("textures", texture_index)
    if "source" in texture:
        image_index = texture["source"]
    else:
        image_index = texture.get("extensions", {}).get("EXT_texture_webp", {}).get("source")
    if image_index is None:
        return None
    image = asset.get_item("images", image_index)
    uri = image.get("uri")
    if not uri:
        stream = io.BytesIO(asset.get_buffer_view_bytes(image["bufferView"]))
    elif uri.startswith("data:"):
        stream = io.BytesIO(decode_data_uri(uri, f"images[{image_index}].uri"))
    else:
        return decode_uri(uri, writer.source_directory)
    try:
        return Image.open(stream)
    except OSError, ValueError, Image.DecompressionBombError:
        return None


def _read_materials(asset: GltfAsset, writer: OutputWriter) -> dict[int, Material]:
    """Return the base color and base color texture of every material of `asset`, by material index."""
    validate_document(asset.document, _MATERIALS_SCHEMA)
    read_image = cache(partial(_read_texture_image, asset, writer))
    materials = {}
    for index, material in enumerate(asset.document["materials"]):
        color, texture_info = _get_base_color(material)
        image = read_image(texture_info["index"]) if texture_info else None
        materials[index] = Material(
            str(material.get("name", index)),
            convert_to_float_array(color).tolist(),
            textures={_COLOR_ROLE: image} if image else {},
            is_opaque=material.get("alphaMode", "OPAQUE") == "OPAQUE",
        )
    writer.record_data_loss("material properties other than the base color")
    return materials


def build_material_assignment(scene: GltfScene) -> MaterialAssignment | None:
    """Return the material of each triangle in the default scene, or None if `scene` has no materials."""
    if not scene.asset.document.get("materials"):
        return None
    index_arrays = []
    for group in scene.get_default_scene_groups():
        for primitive_index in group.primitive_indices:
            primitive = scene.asset.get_primitives(group.node_index)[primitive_index]
            triangle_count = len(scene.read_triangles(replace(group, primitive_indices=[primitive_index])))
            index_arrays.append(np.full(triangle_count, primitive.get("material", _NO_MATERIAL)))
    return MaterialAssignment(np.concatenate(index_arrays), partial(_read_materials, scene.asset))


def read_base_color_uvs(scene: GltfScene, group: PrimitiveGroup) -> np.ndarray:
    """Return the UVs (N, 2) at which the first primitive of `group` samples its base color texture."""
    name, transform = _get_uv_mapping(group.get_primitives(scene.asset)[0], scene.asset.document)
    uvs = scene.read_attribute(group, group.attributes[name], 2)
    u, v = (uvs * convert_to_float_array(transform.get("scale", 1))).T
    angle = float(transform.get("rotation", 0))
    cos = np.cos(angle)
    sin = np.sin(angle)
    return np.c_[cos * u + sin * v, cos * v - sin * u] + convert_to_float_array(transform.get("offset", 0))


class _TextureEntry(NamedTuple):
    """The JSON object of an image or a texture info, and whether the image has transparent pixels."""

    json_object: JsonObject
    has_transparency: bool


def _build_image_entry(asset: GltfAsset, source: Any, writer: OutputWriter) -> _TextureEntry | None:
    """Return the glTF image for `source`, a file name or Pillow image, or None if it cannot be read.

    A PNG or JPEG file is referenced by its URI. Any other image is appended to `asset` as a PNG.
    """
    from PIL import Image

    from iarap.formats.images import encode_png

    file = None
    if isinstance(source, str):
        file = resolve_file_reference(source, writer.source_directory)
        if file is None:
            writer.record_data_loss(f"the missing texture {source}")
            return None
        if not writer.is_copyable(file):
            writer.notes.append(
                f"{source} is outside the model's directory, so the output only refers to it."
            )
            return _TextureEntry({"uri": encode_uri(source)}, has_transparency=False)
    try:
        with Image.open(file) if file else source.copy() as image:
            has_transparency = image.has_transparency_data and bool(
                np.array(image.convert("RGBA"))[..., 3].min() < 255
            )
            if file and file.suffix.lower() in _CORE_IMAGE_SUFFIXES:
                return _TextureEntry({"uri": encode_uri(source)}, has_transparency)
            content = encode_png(image.convert("RGBA" if has_transparency else "RGB"))
    except OSError, ValueError, SyntaxError, NotImplementedError, Image.DecompressionBombError:
        writer.record_data_loss(f"the unreadable texture {source}")
        return None
    entry = {"bufferView": asset.add_buffer_view(content), "mimeType": "image/png"}
    return _TextureEntry(entry, has_transparency)


def _add_texture(asset: GltfAsset, source: Any, writer: OutputWriter) -> _TextureEntry | None:
    """Add a texture of the image `source` to `asset`, and return its texture info, or None on failure."""
    image = _build_image_entry(asset, source, writer)
    if image is None:
        return None
    image_index = asset.add_item("images", image.json_object)
    texture_index = asset.add_item("textures", {"source": image_index})
    return _TextureEntry({"index": texture_index}, image.has_transparency)


def _build_material_entry(material: Material, textures: Mapping[str, _TextureEntry | None]) -> JsonObject:
    """Return the glTF object for `material`. `textures` maps each role to an entry, or None if unreadable."""
    base_color = np.clip(material.base_color, 0, 1).tolist()
    roughness, metalness = np.clip((material.roughness, material.metalness), 0, 1).tolist()
    emissive_color = np.clip(material.emissive_color, 0, 1).tolist()
    pbr: JsonObject = {
        "baseColorFactor": base_color,
        "roughnessFactor": roughness,
        "metallicFactor": metalness,
    }
    entry: JsonObject = {"name": material.name, "pbrMetallicRoughness": pbr, "doubleSided": True}
    if base_color[3] < 1:
        entry["alphaMode"] = "BLEND"
    if any(emissive_color):
        entry["emissiveFactor"] = emissive_color
    texture_members = {
        _COLOR_ROLE: (pbr, "baseColorTexture"),
        _NORMAL_ROLE: (entry, "normalTexture"),
        _EMISSIVE_ROLE: (entry, "emissiveTexture"),
    }
    for role, texture in textures.items():
        if texture is not None:
            owner, member_name = texture_members[role]
            owner[member_name] = texture.json_object
            if role == _COLOR_ROLE and texture.has_transparency and not material.is_opaque:
                entry.setdefault("alphaMode", "MASK")
        elif role == _EMISSIVE_ROLE:
            entry.pop("emissiveFactor", None)
    return entry


def add_materials(
    asset: GltfAsset, materials: Mapping[int, Material], has_uvs: bool, writer: OutputWriter
) -> dict[int, int]:
    """Convert `materials` to glTF materials, and add them to `asset`.

    Args:
        asset: The asset to extend.
        materials: The materials, by their index in the source mesh.
        has_uvs: Whether the mesh has texture coordinates. If not, textures are omitted.
        writer: The output, which resolves texture files and receives the notes.

    Returns:
        The index in `asset` for each key of `materials`.
    """
    texture_cache: dict[object, _TextureEntry | None] = {}
    asset_indices = {}
    for source_index, material in materials.items():
        textures = {}
        if has_uvs:
            for role, source in material.textures.items():
                cache_key = source if isinstance(source, str) else id(source)
                if cache_key not in texture_cache:
                    texture_cache[cache_key] = _add_texture(asset, source, writer)
                textures[role] = texture_cache[cache_key]
        elif material.textures:
            writer.record_data_loss("textures (the shape has no texture coordinates)")
        asset_indices[source_index] = asset.add_item("materials", _build_material_entry(material, textures))
    return asset_indices
