"""Reading glTF files with Draco or meshopt compression."""

import json

import DracoPy
import meshopt
import numpy as np
import pytest
import trimesh
from support.gltf_builder import COMPONENT_TYPES, GltfBuilder, open_glb
from support.round_trips import ROTATION_Z_90, deform_file, make_affine_map, write_file

from iarap.errors import InputError
from iarap.formats.shape_io import read_shape

SPHERE = trimesh.creation.icosphere(1)
VERTICES = np.array(SPHERE.vertices, "<f4")
FACES = np.array(SPHERE.faces, "<u4")
DRACO = "KHR_draco_mesh_compression"
EXT_MESHOPT = "EXT_meshopt_compression"
KHR_MESHOPT = "KHR_meshopt_compression"


def build_draco_model(faces=FACES):
    """Build a Draco-compressed unit sphere with `faces` (None: a point cloud), white where z > 0.1."""
    model = GltfBuilder()
    count = len(VERTICES)
    colors = np.repeat(255 * (VERTICES[:, 2:] > 0.1), 3, 1).astype(np.uint8)
    data = DracoPy.encode(VERTICES, faces, quantization_bits=20, generic_attributes={0: VERTICES, 1: colors})
    attributes = {
        "POSITION": model.declare_accessor(count=count, min=[-1] * 3, max=[1] * 3),
        "NORMAL": model.declare_accessor(count=count),
        "COLOR_0": model.declare_accessor(
            count=count, componentType=COMPONENT_TYPES["uint8"], normalized=True
        ),
    }
    position_id = DracoPy.decode(data).get_attribute_by_type(0)["unique_id"]
    extension = {
        "bufferView": model.add_buffer_view(np.frombuffer(data, np.uint8)),
        "attributes": {"POSITION": position_id, "NORMAL": 0, "COLOR_0": 1},
    }
    primitive = {"attributes": attributes, "extensions": {DRACO: extension}, "mode": 0}
    if faces is not None:
        primitive["mode"] = 4
        primitive["indices"] = model.declare_accessor(
            count=faces.size, componentType=COMPONENT_TYPES["uint16"], type="SCALAR"
        )
    return model.set_scene([primitive], extensionsUsed=[DRACO, "VENDOR_thing"], extensionsRequired=[DRACO])


def add_meshopt_view(model, extension_name, values, mode, filter_name="NONE"):
    """Compress `values` into buffer 0 of `model`, and return the index of their view in fallback buffer 1."""
    index = model.add_buffer_view(np.frombuffer(meshopt.encode_gltf_buffer(values, mode), np.uint8))
    views = model.document["bufferViews"]
    stride = values[0].nbytes
    extension = views[index] | {
        "byteStride": stride,
        "count": len(values),
        "mode": mode,
        "filter": filter_name,
    }
    views[index] = {"buffer": 1, "byteLength": values.nbytes, "extensions": {extension_name: extension}}
    if mode == "ATTRIBUTES":
        views[index]["byteStride"] = stride
    return index


def build_meshopt_model(extension_name=EXT_MESHOPT):
    model = GltfBuilder()
    normals = meshopt.encode_filter_oct(np.pad(VERTICES, ((0, 0), (0, 1))), 8, 16)
    position_view = add_meshopt_view(model, extension_name, VERTICES, "ATTRIBUTES")
    normal_view = add_meshopt_view(model, extension_name, normals, "ATTRIBUTES", "OCTAHEDRAL")
    index_view = add_meshopt_view(model, extension_name, FACES.ravel(), "TRIANGLES")
    attributes = {
        "POSITION": model.declare_accessor(bufferView=position_view, count=len(VERTICES)),
        "NORMAL": model.declare_accessor(
            bufferView=normal_view,
            count=len(VERTICES),
            componentType=COMPONENT_TYPES["int16"],
            normalized=True,
        ),
    }
    indices = model.declare_accessor(
        bufferView=index_view, count=FACES.size, componentType=COMPONENT_TYPES["uint32"], type="SCALAR"
    )
    return model.set_scene(
        [{"attributes": attributes, "indices": indices}], extensionsRequired=[extension_name]
    )


def serialize_with_fallback_buffer(model, extension_name=EXT_MESHOPT):
    document = json.loads(model.to_gltf())
    document["buffers"].append({"byteLength": 10_000, "extensions": {extension_name: {"fallback": True}}})
    return json.dumps(document)


COMPRESSED_FILES = {
    "Draco.glb": build_draco_model().to_glb(),
    "Draco.gltf": build_draco_model().to_gltf(),
    "meshopt.gltf": serialize_with_fallback_buffer(build_meshopt_model()),
    "meshopt.khr.gltf": serialize_with_fallback_buffer(build_meshopt_model(KHR_MESHOPT), KHR_MESHOPT),
}


@pytest.mark.parametrize("filename", COMPRESSED_FILES)
def test_compressed_input_is_deformed_and_written_uncompressed(tmp_path, filename):
    source = write_file(tmp_path / filename, COMPRESSED_FILES[filename])
    output_path = tmp_path / "posed.glb"
    [note] = deform_file(source, make_affine_map(ROTATION_Z_90), output_path).notes
    codec = filename.split(".")[0]
    assert f"has {codec} compression" in note
    document, read_floats = open_glb(output_path)
    assert "compression" not in json.dumps(document)
    assert len(document["buffers"]) == 1

    [posed] = trimesh.load(output_path, process=False).geometry.values()
    assert posed.volume == pytest.approx(SPHERE.volume, rel=1e-4)
    distances = np.linalg.norm(posed.vertices[:, None] - VERTICES @ ROTATION_Z_90.T, axis=2)
    assert distances.min(1).max() < 1e-4
    normals = read_floats(document["meshes"][0]["primitives"][0]["attributes"]["NORMAL"])
    assert np.allclose(normals, posed.vertices, atol=1e-3)


@pytest.mark.parametrize("faces", [FACES, None])
def test_draco_attributes_match_vertex_order(tmp_path, faces):
    mesh = read_shape(write_file(tmp_path / "a.glb", build_draco_model(faces).to_glb())).to_polygon_mesh()
    assert np.array_equal(mesh.vertex_colors[:, 1], 255 * (mesh.vertices[:, 2] > 0.1))


def test_two_primitives_can_use_same_draco_data(tmp_path):
    model = build_draco_model()
    model.document["meshes"] *= 2
    model.document["nodes"].append({"mesh": 1, "translation": [5, 0, 0]})
    shape = read_shape(write_file(tmp_path / "a.glb", model.to_glb()))
    first_instance, second_instance = np.split(shape.vertices, 2)
    assert np.allclose(second_instance - first_instance, [5, 0, 0])


def test_corrupt_draco_data_is_rejected(tmp_path):
    model = build_draco_model()
    model.binary = bytes(len(model.binary))
    with pytest.raises(InputError, match=r"bufferViews\[0\] has invalid Draco data"):
        read_shape(write_file(tmp_path / "a.gltf", model.to_gltf()))


def test_corrupt_meshopt_data_is_rejected(tmp_path):
    model = build_meshopt_model()
    model.binary = bytes(len(model.binary))
    with pytest.raises(InputError, match=r"bufferViews\[0\] has invalid meshopt data"):
        read_shape(write_file(tmp_path / "a.gltf", serialize_with_fallback_buffer(model)))


def test_unknown_draco_attribute_id_is_rejected(tmp_path):
    model = build_draco_model()
    model.document["meshes"][0]["primitives"][0]["extensions"][DRACO]["attributes"]["NORMAL"] = 9
    with pytest.raises(InputError, match=rf"{DRACO}\.attributes\.NORMAL: expected one of .*, got 9"):
        read_shape(write_file(tmp_path / "a.gltf", model.to_gltf()))


def test_decoded_size_is_checked_before_allocation(tmp_path):
    model = build_meshopt_model()
    model.document["bufferViews"][0]["extensions"][EXT_MESHOPT]["count"] = 10**9
    with pytest.raises(InputError, match="limit"):
        read_shape(write_file(tmp_path / "a.gltf", serialize_with_fallback_buffer(model)))
