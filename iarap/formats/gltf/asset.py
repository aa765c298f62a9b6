"""A glTF 2.0 document with its buffers: loading, accessor reads and writes, and serialization."""

import base64
import json
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from iarap.formats.atomic import read_bytes
from iarap.formats.errors import MAX_FACES, MAX_FILE_BYTES, FileFormatError, check_count
from iarap.formats.gltf.validation import (
    ANY,
    STRING,
    UNSIGNED,
    JsonObject,
    ObjectSchema,
    Predicate,
    Reference,
    Schema,
    allow_empty_values,
    build_enum_schema,
    build_validation_error,
    check_nesting_depth,
    validate_document,
)
from iarap.formats.output_writer import OutputWriter, resolve_file_reference
from iarap.formats.text.edits import ByteChunk

COMPONENT_TYPE_UNSIGNED_INT = 5125
COMPONENT_TYPE_FLOAT = 5126
COMPONENT_DTYPES = {
    5120: "i1",
    5121: "u1",
    5122: "<i2",
    5123: "<u2",
    COMPONENT_TYPE_UNSIGNED_INT: "<u4",
    COMPONENT_TYPE_FLOAT: "<f4",
}
COMPONENT_COUNTS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}
MESHOPT_EXTENSIONS = ("EXT_meshopt_compression", "KHR_meshopt_compression")

_ARRAY_BUFFER = 34962  # the `target` of a buffer view of vertex attributes
_ELEMENT_ARRAY_BUFFER = 34963  # the `target` of a buffer view of indices
_IMAGE_MIME_TYPES = {".png": "image/png", ".jpg": "image/jpeg", ".jpeg": "image/jpeg", ".webp": "image/webp"}
_UNSUPPORTED_EXTENSION_REMEDIES = {
    "EXT_mesh_gpu_instancing": "Export it with one node per instance",
    "KHR_gaussian_splatting": "Export it as a PLY",
}

_GLB_MAGIC = b"glTF"
_GLB_VERSION = 2
_GLB_HEADER_BYTES = 12  # magic, version and total length
_GLB_CHUNK_HEADER_BYTES = 8  # length and type
_GLB_MAX_OVERHEAD_BYTES = 40  # upper bound on all headers and padding
_GLB_BINARY_CHUNK_TYPE = b"BIN\0"


# A string or an object instead of the array is tolerated.
_EXTENSION_NAMES = Predicate("an array", lambda value: isinstance(value, list | str | dict))
_VERSION_SCHEMA: Schema = {
    "asset": {"version": ANY},
    "extensionsUsed?": _EXTENSION_NAMES,
    "extensionsRequired?": _EXTENSION_NAMES,
}
_BUFFER_SCHEMA: Schema = (
    {"uri?": STRING, "extensions?": {f"{name}?": {} for name in MESHOPT_EXTENSIONS}},
    lambda buffer, document: ANY if _is_meshopt_fallback(buffer) else {"byteLength": UNSIGNED},
)
BYTE_RANGE_SCHEMA: ObjectSchema = {
    "buffer": Reference("buffers"),
    "byteOffset?": UNSIGNED,
    "byteLength": UNSIGNED,
}
ELEMENT_TYPE_SCHEMA: ObjectSchema = {
    "componentType": build_enum_schema(COMPONENT_DTYPES),
    "type": build_enum_schema(COMPONENT_COUNTS),
}
_STRIDED_VIEW = Reference("bufferViews", {**BYTE_RANGE_SCHEMA, "byteStride?": allow_empty_values(UNSIGNED)})
_STORAGE_SCHEMA: ObjectSchema = {"bufferView": _STRIDED_VIEW, "byteOffset?": UNSIGNED}
_INTEGER_COMPONENT_TYPE = build_enum_schema(
    [code for code in COMPONENT_DTYPES if code != COMPONENT_TYPE_FLOAT]
)
_SPARSE_SCHEMA: Schema = {
    "count": UNSIGNED,
    "indices": {**_STORAGE_SCHEMA, "componentType": _INTEGER_COMPONENT_TYPE},
    "values": _STORAGE_SCHEMA,
}
_STORED_ACCESSOR_SCHEMA: Schema = {**_STORAGE_SCHEMA, **ELEMENT_TYPE_SCHEMA, "count": UNSIGNED}
_ALL_ACCESSORS_SCHEMA: Schema = {
    "bufferViews?": [ANY],
    "accessors?": [
        lambda accessor, document: _STORED_ACCESSOR_SCHEMA if is_stored_accessor(accessor) else ANY
    ],
}
# The index of an accessor that `GltfAsset.read_accessor` can read, given that `check_accessors` has passed.
ACCESSOR_REFERENCE = Reference(
    "accessors", {**ELEMENT_TYPE_SCHEMA, "count": UNSIGNED, "sparse?": allow_empty_values(_SPARSE_SCHEMA)}
)
_IMAGE_URIS_SCHEMA: Schema = {"images?": [{"uri?": STRING}]}
_VIEW_OFFSETS_SCHEMA: Schema = {"bufferViews?": [{"buffer": Reference("buffers"), "byteOffset?": UNSIGNED}]}


def _is_meshopt_fallback(buffer: JsonObject) -> bool:
    """Return whether `buffer` is only a placeholder for decoded meshopt data."""
    extensions = buffer.get("extensions", {})
    return any(extensions.get(name, {}).get("fallback") for name in MESHOPT_EXTENSIONS)


def is_stored_accessor(accessor: Any) -> bool:
    """Return whether `accessor` has a buffer view and a supported type. MAT2 and MAT3 are unsupported."""
    if not isinstance(accessor, dict) or "bufferView" not in accessor:
        return False
    return isinstance(accessor.get("type"), str) and accessor["type"] in COMPONENT_COUNTS


def check_index_values(indices: np.ndarray, length: int, json_path: str) -> None:
    """Reject `indices`, the data at `json_path`, unless they can index an array of `length` elements."""
    if not indices.size:
        return
    for index in (int(indices.max()), int(indices.min())):
        if not -length <= index < length:
            raise build_validation_error(json_path, f"indices below {length}", index)


def compute_accessor_bounds(values: np.ndarray) -> JsonObject:
    """Return the `min` and `max` members of an accessor of `values` (N, C), or an empty dict if N is 0."""
    if not len(values):
        return {}
    return {
        "min": [float(component.min()) for component in values.T],
        "max": [float(component.max()) for component in values.T],
    }


def append_aligned(buffer: bytearray, content: bytes | bytearray) -> int:
    """Append `content` to `buffer` at the next multiple of four bytes, and return that offset."""
    buffer += bytes(-len(buffer) % 4)
    offset = len(buffer)
    buffer += content
    return offset


@dataclass
class GltfAsset:
    """A glTF document and its binary data.

    Index arguments must have been checked by `validate_document`. A buffer cannot be resized while a view of
    it exists, so callers must release the result of a read before they append data.

    Attributes:
        document: The parsed JSON.
        buffers: The content of each entry of `document["buffers"]`.
    """

    document: JsonObject
    buffers: list[bytes | bytearray]

    def get_item(self, array_name: str, index: int) -> JsonObject:
        """Return element `index` of the top-level array `array_name`, such as "nodes"."""
        return self.document[array_name][index]

    def add_item(self, array_name: str, item: JsonObject) -> int:
        """Append `item` to the top-level array `array_name`, and return its index."""
        array = self.document.setdefault(array_name, [])
        array.append(item)
        return len(array) - 1

    def get_primitives(self, node_index: int) -> list[JsonObject]:
        """Return the primitives of the mesh of node `node_index`."""
        mesh_index = self.get_item("nodes", node_index)["mesh"]
        return self.get_item("meshes", mesh_index)["primitives"]

    def get_buffer_view_bytes(self, index: int, buffers: list[Any] | None = None) -> memoryview:
        """Return the bytes of buffer view `index` in `buffers`, which default to those of the asset."""
        view = self.get_item("bufferViews", index)
        buffer = memoryview((buffers or self.buffers)[view["buffer"]])
        start = view.get("byteOffset", 0)
        stop = start + view["byteLength"]
        content = buffer[start:stop]
        if len(content) < view["byteLength"]:
            raise FileFormatError(
                f"is truncated: bufferViews[{index}] ends at byte {stop:,} of a {len(buffer):,}-byte buffer"
            )
        return content

    def _create_array_view(
        self, layout: JsonObject, json_path: str, buffers: list[Any] | None = None
    ) -> np.ndarray:
        """Return a view (count, C) of the data that `layout` describes with the members of an accessor."""
        dtype = np.dtype(COMPONENT_DTYPES[layout["componentType"]])
        component_count = COMPONENT_COUNTS[layout["type"]]
        element_size = component_count * dtype.itemsize
        view_index = layout["bufferView"]
        content = self.get_buffer_view_bytes(view_index, buffers)
        stride = self.get_item("bufferViews", view_index).get("byteStride") or element_size
        if stride < element_size:
            expected = f"at least the element size of {json_path} ({element_size})"
            raise build_validation_error(f"bufferViews[{view_index}].byteStride", expected, stride)
        count = layout["count"]
        start = layout.get("byteOffset", 0)
        stop = max(start, start + (count - 1) * stride + element_size)
        if stop > len(content):
            raise FileFormatError(
                f"is truncated: {json_path} has {count:,} elements and ends at byte {stop:,} "
                f"of bufferViews[{view_index}], which has {len(content):,} bytes"
            )
        return np.ndarray((count, component_count), dtype, content, start, (stride, dtype.itemsize))

    def get_accessor_view(self, index: int, buffers: list[Any] | None = None) -> np.ndarray:
        """Return a view (count, C) of accessor `index` in `buffers`, which default to those of the asset."""
        return self._create_array_view(self.get_item("accessors", index), f"accessors[{index}]", buffers)

    def check_accessors(self) -> None:
        """Raise `FileFormatError` if any accessor, used or unused, exceeds the bounds of its data."""
        validate_document(self.document, _ALL_ACCESSORS_SCHEMA)
        for index, accessor in enumerate(self.document.get("accessors", [])):
            if is_stored_accessor(accessor):
                self.get_accessor_view(index)

    def read_accessor(self, index: int, *component_counts: int, count: int | None = None) -> np.ndarray:
        """Return the values (N, C) of accessor `index`, with sparse values applied and integers dequantized.

        Args:
            index: The index of the accessor, validated as an `ACCESSOR_REFERENCE`.
            component_counts: The allowed values of C.
            count: The required value of N, if there is one.
        """
        accessor = self.get_item("accessors", index)
        json_path = f"accessors[{index}]"
        dtype = np.dtype(COMPONENT_DTYPES[accessor["componentType"]])
        component_count = COMPONENT_COUNTS[accessor["type"]]
        check_count(accessor["count"], 3 * MAX_FACES, f"elements in {json_path}")
        if component_count not in component_counts:
            allowed_types = [
                f'"{name}"' for name, size in COMPONENT_COUNTS.items() if size in component_counts
            ]
            raise build_validation_error(f"{json_path}.type", " or ".join(allowed_types), accessor["type"])
        if count not in (None, accessor["count"]):
            raise build_validation_error(f"{json_path}.count", f"the vertex count {count}", accessor["count"])

        if "bufferView" in accessor:
            values = self.get_accessor_view(index)
        elif count is None and accessor["count"] > sum(map(len, self.buffers)):
            raise FileFormatError(
                f"{json_path} declares {accessor['count']:,} elements but has no bufferView"
            )
        else:
            values = np.zeros((accessor["count"], component_count), dtype)
        if accessor.get("sparse"):
            values = values.copy()
            self._apply_sparse_values(values, accessor, f"{json_path}.sparse")
        if accessor.get("normalized") and dtype.kind != "f":
            return np.maximum(values / np.iinfo(dtype).max, -1)
        return values

    def _apply_sparse_values(self, values: np.ndarray, accessor: JsonObject, json_path: str) -> None:
        """Overwrite the rows of `values` (N, C) that the sparse storage of `accessor` replaces."""
        sparse = accessor["sparse"]
        index_layout = sparse["indices"] | {"count": sparse["count"], "type": "SCALAR"}
        indices = self._create_array_view(index_layout, f"{json_path}.indices")[:, 0]
        check_index_values(indices, len(values), f"{json_path}.indices")
        value_layout = sparse["values"] | {
            "count": sparse["count"],
            "componentType": accessor["componentType"],
            "type": accessor["type"],
        }
        values[indices] = self._create_array_view(value_layout, f"{json_path}.values")

    def get_writable_buffer(self, buffer_index: int) -> bytearray:
        """Return buffer `buffer_index`, after replacing it with a mutable copy if it is immutable."""
        content = self.buffers[buffer_index]
        if not isinstance(content, bytearray):
            content = bytearray(content)
            self.buffers[buffer_index] = content
        return content

    def add_buffer_view(self, content: bytes, buffer_index: int = 0, **members: int) -> int:
        """Append `content` to buffer `buffer_index`, and return the index of a new view with `members`."""
        if not self.buffers:
            self.buffers.append(b"")
            self.add_item("buffers", {})
        offset = append_aligned(self.get_writable_buffer(buffer_index), content)
        view = {"buffer": buffer_index, "byteOffset": offset, "byteLength": len(content), **members}
        return self.add_item("bufferViews", view)

    def append_accessor_data(
        self, values: np.ndarray, buffer_index: int = 0, *, set_buffer_target: bool = True
    ) -> JsonObject:
        """Append `values` (N, C) to buffer `buffer_index`, and return an accessor object that describes them.

        The accessor is not added to `document`. With `set_buffer_target`, the buffer view is marked as
        indices if C is 1, and otherwise as vertex attributes.
        """
        component_count = values.shape[1]
        view_members = {}
        if set_buffer_target:
            view_members["target"] = _ELEMENT_ARRAY_BUFFER if component_count == 1 else _ARRAY_BUFFER
        return {
            "bufferView": self.add_buffer_view(values.tobytes(), buffer_index, **view_members),
            "componentType": next(code for code, dtype in COMPONENT_DTYPES.items() if values.dtype == dtype),
            "count": len(values),
            "type": next(name for name, size in COMPONENT_COUNTS.items() if size == component_count),
        }

    def add_accessor(
        self, values: np.ndarray, *, set_buffer_target: bool = True, set_bounds: bool = False
    ) -> int:
        """Add an accessor of `values` (N, C), with `min` and `max` if `set_bounds`, and return its index.

        See `append_accessor_data` for `set_buffer_target`.
        """
        accessor = self.append_accessor_data(values, set_buffer_target=set_buffer_target)
        if set_bounds:
            accessor |= compute_accessor_bounds(values)
        return self.add_item("accessors", accessor)


def encode_uri(filename: str) -> str:
    """Percent-encode `filename`, which may contain bytes that are not valid UTF-8."""
    return quote(filename, errors="surrogateescape")


def decode_uri(uri: str, directory: Path) -> str:
    """Return the file name that `uri` refers to, relative to `directory`.

    The literal `uri` is tried first, because some exporters do not escape `%`.
    """
    for filename in (uri, unquote(uri, errors="surrogateescape")):
        if resolve_file_reference(filename, directory):
            return filename
    return unquote(uri)


def decode_data_uri(uri: str, json_path: str) -> bytes:
    """Return the payload of the base64 data URI `uri`, which is the value at `json_path`."""
    try:
        return base64.b64decode(uri.partition(",")[2])
    except ValueError:
        raise build_validation_error(json_path, "a base64 data URI", uri) from None


def get_declared_extensions(document: JsonObject) -> list[str]:
    """Return the names of the extensions that `document` declares as used or required."""
    names = [*document.get("extensionsUsed", []), *document.get("extensionsRequired", [])]
    return [name for name in names if isinstance(name, str)]


def _read_uint32(data: bytes, offset: int) -> int:
    return int.from_bytes(data[offset : offset + 4], "little")


def _split_glb(data: bytes) -> tuple[bytes, bytes | None]:
    """Return the JSON chunk of the GLB file `data`, and its binary chunk if it has one."""
    version = _read_uint32(data, 4)
    if len(data) >= 8 and version != _GLB_VERSION:
        raise FileFormatError(f"is GLB version {version}", "Convert it to glTF 2.0")
    json_start = _GLB_HEADER_BYTES + _GLB_CHUNK_HEADER_BYTES
    json_stop = json_start + _read_uint32(data, _GLB_HEADER_BYTES)
    expected_length = max(_read_uint32(data, 8), json_stop)
    if len(data) < expected_length:
        raise FileFormatError(f"is truncated: expected {expected_length:,} bytes, got {len(data):,}")
    json_chunk = data[json_start:json_stop]
    binary_start = json_stop + _GLB_CHUNK_HEADER_BYTES
    if data[json_stop + 4 : binary_start] != _GLB_BINARY_CHUNK_TYPE:
        return json_chunk, None
    return json_chunk, data[binary_start : binary_start + _read_uint32(data, json_stop)]


def _parse_document(json_chunk: bytes) -> JsonObject:
    """Parse `json_chunk`, and reject an unsupported version or extension."""
    try:
        document = json.loads(json_chunk.rstrip(b"\0"))
    except (ValueError, RecursionError) as error:
        raise FileFormatError(f"invalid glTF: the JSON cannot be parsed ({error!s:.200})") from None
    validate_document(document, _VERSION_SCHEMA)
    check_nesting_depth(document)
    version = str(document["asset"]["version"])
    if not version.startswith("2"):
        raise FileFormatError(f"is glTF {version[:20]}", "Convert it to glTF 2.0")
    for extension in get_declared_extensions(document):
        if extension in _UNSUPPORTED_EXTENSION_REMEDIES:
            raise FileFormatError(
                f"uses {extension}, which is not supported", _UNSUPPORTED_EXTENSION_REMEDIES[extension]
            )
    return document


def _load_buffer(buffer: JsonObject, index: int, binary_chunk: bytes | None, directory: Path) -> bytes:
    """Return the data of `buffer`, which is entry `index` of the document's `buffers` array.

    The source is the GLB `binary_chunk`, a data URI or a file in `directory`.
    """
    if "uri" not in buffer:
        if index > 0 or binary_chunk is None:
            raise build_validation_error(f"buffers[{index}]", 'a "uri" member or a GLB binary chunk', buffer)
        return binary_chunk
    uri = buffer["uri"]
    if uri.startswith("data:"):
        return decode_data_uri(uri, f"buffers[{index}].uri")
    file = resolve_file_reference(decode_uri(uri, directory), directory)
    if file is None or not file.is_relative_to(directory.resolve()):
        raise FileFormatError(
            f"buffers[{index}].uri {uri[:200]!r} is not a file in the model's directory",
            "URLs are never downloaded: put the buffer in that directory, or export a .glb",
        )
    return read_bytes(file, MAX_FILE_BYTES)


def load_asset(path: Path, data: bytes) -> GltfAsset:
    """Load the `.gltf` or `.glb` file at `path` from its content `data`.

    External buffers are read only from the directory of `path` and its subdirectories.
    """
    json_chunk, binary_chunk = _split_glb(data) if data.startswith(_GLB_MAGIC) else (data, None)
    document = _parse_document(json_chunk)
    validate_document(document, {"buffers?": [_BUFFER_SCHEMA]})
    buffers: list[bytes | bytearray] = []
    total_length = 0
    for index, buffer in enumerate(document.get("buffers", [])):
        if _is_meshopt_fallback(buffer):
            buffers.append(b"")
            continue
        content = _load_buffer(buffer, index, binary_chunk, path.parent)
        length = buffer["byteLength"]
        if len(content) < length:
            raise FileFormatError(
                f"is truncated: buffers[{index}] declares {length:,} bytes, but has {len(content):,}"
            )
        buffers.append(content[:length])
        total_length += length
        check_count(total_length, MAX_FILE_BYTES, "bytes of buffers")
    return GltfAsset(document, buffers)


def _export_image(asset: GltfAsset, image: JsonObject, writer: OutputWriter, *, embed: bool) -> None:
    """Embed the external file of `image` in `asset` if `embed` is true, else queue a copy in `writer`."""
    if "uri" not in image or image["uri"].startswith("data:"):
        return
    filename = decode_uri(image["uri"], writer.source_directory)
    file = resolve_file_reference(filename, writer.source_directory)
    if embed and file and writer.is_copyable(file) and file.suffix.lower() in _IMAGE_MIME_TYPES:
        del image["uri"]
        image["bufferView"] = asset.add_buffer_view(read_bytes(file, MAX_FILE_BYTES))
        image["mimeType"] = _IMAGE_MIME_TYPES[file.suffix.lower()]
        return
    reference = writer.copy_referenced_file(filename)
    if reference != filename:
        image["uri"] = encode_uri(reference)


def _merge_buffers(asset: GltfAsset) -> None:
    """Concatenate all buffers of `asset` into the first, which becomes the GLB binary chunk."""
    validate_document(asset.document, _VIEW_OFFSETS_SCHEMA)
    merged = asset.get_writable_buffer(0)
    offsets = [0]
    for content in asset.buffers[1:]:
        offsets.append(append_aligned(merged, content))
    for view in asset.document.get("bufferViews", []):
        view.update(byteOffset=view.get("byteOffset", 0) + offsets[view["buffer"]], buffer=0)
    del asset.buffers[1:]
    del asset.document["buffers"][1:]
    asset.document["buffers"][0].pop("uri", None)


def _export_buffers(asset: GltfAsset, writer: OutputWriter, *, is_glb: bool) -> bytes | bytearray:
    """Store each buffer of `asset` as a data URI or a sidecar file of `writer`.

    If `is_glb` is true, the GLB binary chunk is returned instead of being stored.
    """
    binary_chunk: bytes | bytearray = b""
    entries = asset.document.get("buffers", [])
    for index, (buffer, content) in enumerate(zip(entries, asset.buffers, strict=True)):
        buffer["byteLength"] = len(content)
        if is_glb and index == 0 and "uri" not in buffer:
            binary_chunk = content
        elif buffer.get("uri", "").startswith("data:"):
            buffer["uri"] = "data:application/octet-stream;base64," + base64.b64encode(content).decode()
        else:
            filename = f"{writer.path.stem}.{index}.bin" if index else f"{writer.path.stem}.bin"
            buffer["uri"] = encode_uri(writer.add_sidecar_file(filename, bytes(content)))
    return binary_chunk


def _pack_glb_chunk(chunk_type: bytes, content: bytes | bytearray, padding_byte: bytes) -> list[ByteChunk]:
    padding = padding_byte * (-len(content) % 4)
    return [struct.pack("<I4s", len(content) + len(padding), chunk_type), content, padding]


def _pack_glb(document: JsonObject, binary_chunk: bytes | bytearray) -> list[ByteChunk]:
    json_chunk = json.dumps(document, separators=(",", ":")).encode()
    check_count(len(json_chunk) + len(binary_chunk) + _GLB_MAX_OVERHEAD_BYTES, 2**32, "bytes for one .glb")
    chunks = _pack_glb_chunk(b"JSON", json_chunk, b" ")
    if binary_chunk:
        chunks += _pack_glb_chunk(_GLB_BINARY_CHUNK_TYPE, binary_chunk, b"\0")
    total_length = _GLB_HEADER_BYTES + sum(map(len, chunks))
    return [struct.pack("<4sII", _GLB_MAGIC, _GLB_VERSION, total_length), *chunks]


def serialize_asset(
    asset: GltfAsset, writer: OutputWriter, *, is_conversion: bool = False
) -> list[ByteChunk]:
    """Return the main file content of `asset`, and queue its external images and buffers in `writer`.

    Args:
        asset: The asset to write. It is modified in place.
        writer: The output, whose suffix selects `.gltf` or `.glb`.
        is_conversion: Whether the input had another format. If so, a GLB embeds all buffers and images.
    """
    is_glb = writer.path.suffix.lower() == ".glb"
    is_self_contained = is_glb and is_conversion
    validate_document(asset.document, _IMAGE_URIS_SCHEMA)
    for image in asset.document.get("images", []):
        _export_image(asset, image, writer, embed=is_self_contained)
    if is_self_contained and asset.buffers:
        _merge_buffers(asset)
    binary_chunk = _export_buffers(asset, writer, is_glb=is_glb)
    if is_glb:
        return _pack_glb(asset.document, binary_chunk)
    return [json.dumps(asset.document, indent=2).encode(), b"\n"]
