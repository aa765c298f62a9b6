"""Building and reading small glTF files, independently of the code under test."""

import base64
import json
import struct

import numpy as np

TRIANGLE = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0]], "<f4")
TRIANGLE_NORMALS = np.array([[0, 0, 1]] * 3, "<f4")
COMPONENT_TYPES = {
    "int8": 5120,
    "uint8": 5121,
    "int16": 5122,
    "uint16": 5123,
    "uint32": 5125,
    "float32": 5126,
}
ACCESSOR_TYPES = {1: "SCALAR", 2: "VEC2", 3: "VEC3", 4: "VEC4", 16: "MAT4"}

GLB_HEADER_BYTES = 12
CHUNK_HEADER_BYTES = 8


def pack_glb_chunk(chunk_type, content, padding_byte):
    content += padding_byte * (-len(content) % 4)
    return struct.pack("<I", len(content)) + chunk_type + content


class GltfBuilder:
    """A builder of a glTF `document` with one buffer, `binary`.

    The methods' `members` keyword arguments are added to the JSON object that they write.
    """

    def __init__(self):
        self.binary = b""
        self.document = {"asset": {"version": "2.0"}, "accessors": [], "bufferViews": []}

    def add_buffer_view(self, values, **members):
        """Append the array `values` to the buffer, and return the index of its buffer view."""
        self.binary += bytes(-len(self.binary) % 4)
        view = {"buffer": 0, "byteOffset": len(self.binary), "byteLength": values.nbytes, **members}
        self.binary += values.tobytes()
        self.document["bufferViews"].append(view)
        return len(self.document["bufferViews"]) - 1

    def declare_accessor(self, **members):
        """Append an accessor with `members` (default: 3 float32 VEC3s) but no data, and return its index."""
        defaults = {"componentType": COMPONENT_TYPES["float32"], "count": 3, "type": "VEC3"}
        self.document["accessors"].append(defaults | members)
        return len(self.document["accessors"]) - 1

    def add_accessor(self, values, dtype="<f4", **members):
        """Store `values` (N, ...) as `dtype`, and return the index of their accessor."""
        values = np.asarray(values, dtype).reshape(len(values), -1)
        return self.declare_accessor(
            bufferView=self.add_buffer_view(values),
            count=len(values),
            componentType=COMPONENT_TYPES[values.dtype.name],
            type=ACCESSOR_TYPES[values.shape[1]],
            **members,
        )

    def set_scene(self, primitives=None, nodes=None, **members):
        """Set `nodes` and one mesh of `primitives` (default: one triangle in one node). Return `self`."""
        primitives = primitives or [{"attributes": {"POSITION": self.add_accessor(TRIANGLE)}}]
        self.document |= {"meshes": [{"primitives": primitives}], "nodes": nodes or [{"mesh": 0}], **members}
        return self

    def to_gltf(self, uri=None):
        """Return the text of a `.gltf` file whose buffer has `uri`, by default a data URI."""
        uri = uri or "data:application/octet-stream;base64," + base64.b64encode(self.binary).decode()
        return json.dumps({**self.document, "buffers": [{"uri": uri, "byteLength": len(self.binary)}]})

    def to_glb(self):
        """Return the content of a `.glb` file."""
        text = json.dumps({**self.document, "buffers": [{"byteLength": len(self.binary)}]})
        chunks = pack_glb_chunk(b"JSON", text.encode(), b" ") + pack_glb_chunk(b"BIN\0", self.binary, b"\0")
        return b"glTF" + struct.pack("<II", 2, GLB_HEADER_BYTES + len(chunks)) + chunks


def read_glb(path):
    """Check the length and alignment of the GLB at `path`, and return its document and binary chunk."""
    data = path.read_bytes()
    total_length, json_length = struct.unpack_from("<II", data, 8)
    assert total_length == len(data)
    assert total_length % 4 == 0
    assert json_length % 4 == 0
    json_start = GLB_HEADER_BYTES + CHUNK_HEADER_BYTES
    json_stop = json_start + json_length
    return json.loads(data[json_start:json_stop]), data[json_stop + CHUNK_HEADER_BYTES :]


def open_glb(path):
    """Return the document of the GLB at `path`, and a function that reads a float vector accessor."""
    document, binary = read_glb(path)

    def read_floats(accessor_index):
        accessor = document["accessors"][accessor_index]
        assert accessor["componentType"] == COMPONENT_TYPES["float32"]
        view = document["bufferViews"][accessor["bufferView"]]
        component_count = int(accessor["type"].removeprefix("VEC"))
        offset = view["byteOffset"] + accessor.get("byteOffset", 0)
        stride = view.get("byteStride", 4 * component_count)
        return np.ndarray((accessor["count"], component_count), "<f4", binary, offset, (stride, 4))

    return document, read_floats


def build_full_featured_model():
    """Build two instances of an indexed triangle with normals, tangents, a morph target and an animation."""
    model = GltfBuilder()
    attributes = {
        "POSITION": model.add_accessor(TRIANGLE, min=[0, 0, 0], max=[1, 1, 0]),
        "NORMAL": model.add_accessor(TRIANGLE_NORMALS),
        "TANGENT": model.add_accessor([[1, 0, 0, -1]] * 3),
        "TEXCOORD_0": model.add_accessor(TRIANGLE[:, :2]),
    }
    target = {
        "POSITION": model.add_accessor([[0.5, 0, 0]] * 3),
        "NORMAL": model.add_accessor([[0.25, 0, 0]] * 3),
    }
    sampler = {"input": model.add_accessor([0, 1]), "output": model.add_accessor([[0, 0, 0], [0, 0, 1]])}
    channel = {"sampler": 0, "target": {"node": 0, "path": "translation"}}
    primitive = {
        "attributes": attributes,
        "targets": [target],
        "indices": model.add_accessor([0, 1, 2], "<u2"),
    }
    nodes = [
        {"name": "body", "mesh": 0, "children": [1]},
        {"name": "wheel", "mesh": 0, "translation": [3, 0, 0], "rotation": [0, 0, 1, 0], "scale": [2, 2, 2]},
    ]
    return model.set_scene(
        [primitive],
        nodes,
        scenes=[{"nodes": [0]}],
        animations=[{"samplers": [sampler], "channels": [channel]}],
        extensions={"VENDOR_thing": {"answer": 42}},
    )
