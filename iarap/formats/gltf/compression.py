"""Decompression of the Draco and meshopt data in a glTF asset, when it is loaded."""

from typing import Any

import numpy as np

from iarap.formats.errors import MAX_FILE_BYTES, FileFormatError, check_count
from iarap.formats.gltf.asset import (
    BYTE_RANGE_SCHEMA,
    COMPONENT_COUNTS,
    COMPONENT_DTYPES,
    COMPONENT_TYPE_UNSIGNED_INT,
    ELEMENT_TYPE_SCHEMA,
    MESHOPT_EXTENSIONS,
    GltfAsset,
    append_aligned,
    compute_accessor_bounds,
    get_declared_extensions,
)
from iarap.formats.gltf.scene import MODE_TRIANGLES
from iarap.formats.gltf.validation import (
    ANY,
    STRING,
    UNSIGNED,
    Integer,
    JsonObject,
    Reference,
    Schema,
    allow_empty_values,
    build_enum_schema,
    build_validation_error,
    validate_document,
)

_DRACO_EXTENSION = "KHR_draco_mesh_compression"
_INDEX_ELEMENT_TYPE = {"componentType": COMPONENT_TYPE_UNSIGNED_INT, "type": "SCALAR"}

_MESHOPT_SCHEMA: Schema = (
    BYTE_RANGE_SCHEMA,
    {
        "count": UNSIGNED,
        "byteStride": Integer("an integer from 1 to 256", minimum=1, maximum=256),
        "mode": build_enum_schema(["ATTRIBUTES", "TRIANGLES", "INDICES"]),
    },
    lambda extension, document: (
        {"filter?": allow_empty_values(STRING)} if extension["mode"] == "ATTRIBUTES" else ANY
    ),
)
_BUFFER_VIEW_SCHEMA: Schema = (
    {"extensions?": {f"{name}?": allow_empty_values(_MESHOPT_SCHEMA) for name in MESHOPT_EXTENSIONS}},
    lambda view, document: ANY if _get_extension(view, *MESHOPT_EXTENSIONS) else BYTE_RANGE_SCHEMA,
)
_DRACO_SCHEMA: Schema = {"bufferView": Reference("bufferViews"), "attributes": {"*": UNSIGNED}}
_DECODED_ATTRIBUTE = Reference("accessors", ELEMENT_TYPE_SCHEMA)
_DECODED_INDICES = Reference("accessors", {})


def _build_draco_accessors_schema(primitive: JsonObject, document: JsonObject) -> Schema:
    draco = _get_extension(primitive, _DRACO_EXTENSION)
    if not draco:
        return ANY
    return {
        "attributes": {f"{name}!": _DECODED_ATTRIBUTE for name in ["POSITION", *draco["attributes"]]},
        "indices?": lambda index, document: ANY if index is None else _DECODED_INDICES,
    }


_PRIMITIVE_SCHEMA: Schema = (
    {"extensions?": {f"{_DRACO_EXTENSION}?": allow_empty_values(_DRACO_SCHEMA)}},
    _build_draco_accessors_schema,
)
_COMPRESSION_SCHEMA: Schema = {
    "buffers": [ANY],
    "bufferViews": [_BUFFER_VIEW_SCHEMA],
    "meshes?": [{"primitives": [_PRIMITIVE_SCHEMA]}],
}


def _get_extension(owner: JsonObject, *names: str) -> JsonObject | None:
    """Return the first extension of `owner` that has one of `names`, or None."""
    extensions = owner.get("extensions", {})
    return next((extensions[name] for name in names if name in extensions), None)


def _pop_extension(owner: JsonObject, *names: str) -> JsonObject | None:
    """Remove the extensions with `names` from `owner`, and return the first of them, or None."""
    extensions = owner.get("extensions", {})
    removed = [extensions.pop(name) for name in names if name in extensions]
    if not removed:
        return None
    if not extensions:
        del owner["extensions"]
    return removed[0]


def _decode_meshopt(asset: GltfAsset, extension: JsonObject, view_index: int) -> bytes:
    """Return the decoded content of buffer view `view_index`, which has the meshopt `extension`."""
    import meshopt

    start = extension.get("byteOffset", 0)
    data = bytes(asset.buffers[extension["buffer"]][start : start + extension["byteLength"]])
    try:
        decoded = meshopt.decode_gltf_buffer(
            data,
            extension["count"],
            extension["byteStride"],
            extension["mode"],
            extension.get("filter") or None,
        )
    except (ValueError, RuntimeError) as error:
        raise FileFormatError(
            f"bufferViews[{view_index}] has invalid meshopt data ({error!s:.200})"
        ) from None
    return decoded.tobytes()


def _decode_buffer_views(asset: GltfAsset) -> list[bytes]:
    """Return the decoded content of every buffer view of `asset`, and remove the meshopt extensions."""
    views = asset.document["bufferViews"]
    extensions = [_pop_extension(view, *MESHOPT_EXTENSIONS) for view in views]
    decoded_size = sum(
        extension["count"] * extension["byteStride"] if extension else view["byteLength"]
        for view, extension in zip(views, extensions, strict=True)
    )
    check_count(decoded_size, MAX_FILE_BYTES, "bytes of buffers")
    return [
        _decode_meshopt(asset, extension, index) if extension else bytes(asset.get_buffer_view_bytes(index))
        for index, extension in enumerate(extensions)
    ]


class _DracoDecoder:
    """Decodes Draco primitives to uncompressed accessors, and appends their data to `view_contents`."""

    def __init__(self, asset: GltfAsset, view_contents: list[bytes]) -> None:
        self._asset = asset
        self._view_contents = view_contents
        self._decoded_meshes: dict[int, Any] = {}  # by buffer view
        self._stored_accessors: dict[tuple[int, int | None], int] = {}  # by buffer view and declared accessor

    def decode_primitive(self, primitive: JsonObject, extension: JsonObject, json_path: str) -> None:
        """Decode `primitive`, which is at `json_path` and had the Draco `extension`."""
        view_index = extension["bufferView"]
        mesh = self._decode_view(view_index)
        values_by_id = {attribute["unique_id"]: attribute["data"] for attribute in mesh.attributes}
        attributes = primitive["attributes"]
        for name, attribute_id in extension["attributes"].items():
            if values_by_id.get(attribute_id) is None:
                raise build_validation_error(
                    f"{json_path}.extensions.{_DRACO_EXTENSION}.attributes.{name}",
                    f"one of the Draco attribute ids {sorted(values_by_id)}",
                    attribute_id,
                )
            attributes[name] = self._store_values(
                view_index, attributes[name], values_by_id[attribute_id], {}
            )
        faces = getattr(mesh, "faces", ())
        if len(faces):
            indices = np.reshape(faces, (-1, 1))
            declared_index = primitive.get("indices")
            primitive["indices"] = self._store_values(
                view_index, declared_index, indices, _INDEX_ELEMENT_TYPE
            )
            primitive["mode"] = MODE_TRIANGLES

    def _decode_view(self, view_index: int) -> Any:
        import DracoPy

        if view_index not in self._decoded_meshes:
            try:
                self._decoded_meshes[view_index] = DracoPy.decode(self._view_contents[view_index])
            except DracoPy.FileTypeException, ValueError:
                raise FileFormatError(f"bufferViews[{view_index}] has invalid Draco data") from None
        return self._decoded_meshes[view_index]

    def _store_values(
        self, view_index: int, declared_index: int | None, values: np.ndarray, overrides: JsonObject
    ) -> int:
        """Store `values` (N, C), decoded from buffer view `view_index`, and return their accessor's index.

        That accessor has the members of accessor `declared_index`, updated with `overrides`.
        """
        key = view_index, declared_index
        if key in self._stored_accessors:
            return self._stored_accessors[key]
        declared = {} if declared_index is None else self._asset.get_item("accessors", declared_index)
        accessor = declared | overrides
        if values.shape[1:] != (COMPONENT_COUNTS[accessor["type"]],):
            expected = f"the type of its Draco data, which has shape {values.shape}"
            raise build_validation_error(f"accessors[{declared_index}].type", expected, accessor["type"])
        accessor |= self._append_values(accessor, values)
        # A declared accessor has a buffer view if another primitive has already stored its data there.
        if declared_index is None or "bufferView" in declared:
            self._stored_accessors[key] = self._asset.add_item("accessors", accessor)
        else:
            self._asset.document["accessors"][declared_index] = accessor
            self._stored_accessors[key] = declared_index
        return self._stored_accessors[key]

    def _append_values(self, accessor: JsonObject, values: np.ndarray) -> JsonObject:
        """Add a buffer view of `values` (N, C), cast to the `componentType` of `accessor`.

        Returns:
            The members to update in `accessor`.
        """
        dtype = np.dtype(COMPONENT_DTYPES[accessor["componentType"]])
        is_quantized = accessor.get("normalized") and dtype.kind != "f"
        if is_quantized and values.dtype.kind == "f" and np.abs(values).max(initial=0) <= 1:
            values = np.rint(values * np.iinfo(dtype).max)
        values = np.ascontiguousarray(values, dtype)
        element_bytes = values.view(np.uint8)
        padding = -element_bytes.shape[1] % 4  # glTF aligns each element to four bytes.
        element_bytes = np.pad(element_bytes, ((0, 0), (0, padding)))
        self._view_contents.append(element_bytes.tobytes())
        view_index = self._asset.add_item(
            "bufferViews", {"byteStride": element_bytes.shape[1]} if padding else {}
        )
        bounds = compute_accessor_bounds(values) if "min" in accessor else {}
        return {"bufferView": view_index, "byteOffset": 0, "count": len(values), **bounds}


def _decode_draco_primitives(asset: GltfAsset, view_contents: list[bytes]) -> None:
    """Replace every Draco primitive of `asset` with an uncompressed one, updating `view_contents`."""
    compressed_views = []
    pending_primitives = []
    for mesh_index, mesh in enumerate(asset.document.get("meshes", [])):
        for primitive_index, primitive in enumerate(mesh["primitives"]):
            extension = _pop_extension(primitive, _DRACO_EXTENSION)
            if not extension:
                continue
            compressed_views.append(extension["bufferView"])
            # A file may store uncompressed data too, as a fallback for programs without a decoder.
            if "bufferView" not in asset.get_item("accessors", primitive["attributes"]["POSITION"]):
                json_path = f"meshes[{mesh_index}].primitives[{primitive_index}]"
                pending_primitives.append((primitive, extension, json_path))
    decoder = _DracoDecoder(asset, view_contents)
    for primitive, extension, json_path in pending_primitives:
        decoder.decode_primitive(primitive, extension, json_path)
    for view_index in compressed_views:
        view_contents[view_index] = bytes(4)  # A placeholder preserves the indices of the other views.


def _rebuild_buffer(asset: GltfAsset, view_contents: list[bytes]) -> None:
    """Replace the buffers of `asset` with one that contains `view_contents`, and update the views."""
    document = asset.document
    merged = bytearray()
    for view, content in zip(document["bufferViews"], view_contents, strict=True):
        view.update(buffer=0, byteOffset=append_aligned(merged, content), byteLength=len(content))
    has_data_uri = any(buffer.get("uri", "").startswith("data:") for buffer in document["buffers"])
    asset.buffers = [bytes(merged)]
    document["buffers"] = [{"uri": "data:"} if has_data_uri else {}]


def decompress_asset(asset: GltfAsset) -> list[str]:
    """Decompress `asset` in place into one buffer, and return the names of the codecs that it declares."""
    document = asset.document
    declared_extensions = set(get_declared_extensions(document))
    codecs = []
    if _DRACO_EXTENSION in declared_extensions:
        codecs.append("Draco")
    if not declared_extensions.isdisjoint(MESHOPT_EXTENSIONS):
        codecs.append("meshopt")
    if not codecs:
        return []
    validate_document(document, _COMPRESSION_SCHEMA)
    view_contents = _decode_buffer_views(asset)
    _decode_draco_primitives(asset, view_contents)
    _rebuild_buffer(asset, view_contents)
    for key in ("extensionsUsed", "extensionsRequired"):
        names = [
            name for name in document.pop(key, []) if name not in (_DRACO_EXTENSION, *MESHOPT_EXTENSIONS)
        ]
        if names:
            document[key] = names
    return codecs
