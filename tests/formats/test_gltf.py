"""Reading and deforming glTF geometry: nodes, instances, accessors, skins and buffers."""

import numpy as np
import pytest
from support.gltf_builder import (
    COMPONENT_TYPES,
    TRIANGLE,
    TRIANGLE_NORMALS,
    GltfBuilder,
    build_full_featured_model,
    open_glb,
)
from support.round_trips import (
    apply_quadratic_bend,
    compute_bent_normals,
    compute_signed_areas,
    make_affine_map,
    write_and_deform_file,
    write_file,
)

from iarap.errors import InputError
from iarap.formats.shape_io import read_shape

WHEEL_SCALE = [-2, -2, 2]  # the scale of the node "wheel", combined with its rotation by 180 degrees
WHEEL_VERTICES = TRIANGLE * WHEEL_SCALE + [3, 0, 0]
FLOAT_VEC3 = {"componentType": COMPONENT_TYPES["float32"], "type": "VEC3"}


def read_model(directory, model):
    return read_shape(write_file(directory / "a.glb", model.to_glb()))


def deform_model(directory, model, deformation):
    """Write `model` as a GLB in `directory`, apply `deformation`, and return the output path."""
    return write_and_deform_file(directory, ".glb", model.to_glb(), deformation)


def test_nodes_define_world_positions_and_face_groups(tmp_path):
    shape = read_shape(write_file(tmp_path / "a.gltf", build_full_featured_model().to_gltf()))
    assert np.allclose(shape.vertices, np.vstack([TRIANGLE, WHEEL_VERTICES]))
    assert {name: faces.tolist() for name, faces in shape.groups.items()} == {"body": [0, 1], "wheel": [1]}


def test_deformation_copies_instanced_mesh_and_preserves_other_members(tmp_path):
    model = build_full_featured_model()
    document, _ = open_glb(deform_model(tmp_path, model, apply_quadratic_bend))
    assert [node["mesh"] for node in document["nodes"]] == [0, 1]
    assert len(document["meshes"]) == 2
    for name in ("animations", "extensions", "scenes"):
        assert document[name] == model.document[name]


@pytest.mark.parametrize(
    ("mesh_index", "rest", "scale"), [(0, TRIANGLE, [1, 1, 1]), (1, WHEEL_VERTICES, WHEEL_SCALE)]
)
def test_instance_is_deformed_with_normals_tangents_and_morph_targets(tmp_path, mesh_index, rest, scale):
    document, read_floats = open_glb(
        deform_model(tmp_path, build_full_featured_model(), apply_quadratic_bend)
    )
    primitive = document["meshes"][mesh_index]["primitives"][0]
    attributes = primitive["attributes"]
    [target] = primitive["targets"]
    posed, jacobians = apply_quadratic_bend(rest.astype(float))
    signs = np.sign(scale)

    local_positions = read_floats(attributes["POSITION"])
    assert np.allclose(local_positions * scale + rest[0], posed)
    assert document["accessors"][attributes["POSITION"]]["max"] == local_positions.max(axis=0).tolist()
    assert np.allclose(read_floats(attributes["NORMAL"]) * signs, compute_bent_normals(rest))
    assert np.array_equal(read_floats(attributes["TEXCOORD_0"]), TRIANGLE[:, :2])

    world_tangents = jacobians[:, :, 0] * signs[0]
    tangent_lengths = np.linalg.norm(world_tangents, axis=1, keepdims=True)
    expected_tangents = np.column_stack([world_tangents * signs / tangent_lengths, [-1] * 3])
    assert np.allclose(read_floats(attributes["TANGENT"]), expected_tangents)
    assert np.allclose(read_floats(target["POSITION"]) * signs, 0.5 * world_tangents)
    assert np.allclose(read_floats(target["NORMAL"]), [0.25, 0, 0] / tangent_lengths)


def test_interleaved_attributes_are_replaced_in_place(tmp_path):
    model = GltfBuilder()
    view_index = model.add_buffer_view(np.hstack([TRIANGLE_NORMALS, TRIANGLE]), byteStride=24)
    attributes = {
        "NORMAL": model.declare_accessor(bufferView=view_index),
        "POSITION": model.declare_accessor(bufferView=view_index, byteOffset=12),
    }
    model.set_scene([{"attributes": attributes}])
    document, read_floats = open_glb(deform_model(tmp_path, model, apply_quadratic_bend))
    assert document["bufferViews"] == model.document["bufferViews"]
    assert np.allclose(read_floats(attributes["NORMAL"]), compute_bent_normals(TRIANGLE))
    assert np.allclose(read_floats(attributes["POSITION"]), apply_quadratic_bend(TRIANGLE)[0])


@pytest.mark.parametrize("is_same_accessor", [True, False])
def test_attribute_aliasing_positions_is_preserved(tmp_path, is_same_accessor):
    model = GltfBuilder()
    position_accessor = model.add_accessor(TRIANGLE)
    color_accessor = position_accessor if is_same_accessor else model.declare_accessor(bufferView=0)
    model.set_scene([{"attributes": {"POSITION": position_accessor, "COLOR_0": color_accessor}}] * 2)
    assert len(read_model(tmp_path, model).vertices) == 3
    document, read_floats = open_glb(deform_model(tmp_path, model, make_affine_map(translation=1)))
    for primitive in document["meshes"][0]["primitives"]:
        assert np.array_equal(read_floats(primitive["attributes"]["POSITION"]), TRIANGLE + 1)
        assert np.array_equal(read_floats(primitive["attributes"]["COLOR_0"]), TRIANGLE)


def test_quantized_and_sparse_accessors_are_written_as_dense_floats(tmp_path):
    model = GltfBuilder()
    index_view = model.add_buffer_view(np.array([1], "u1"))
    sparse = {
        "count": 1,
        "indices": {"bufferView": index_view, "componentType": COMPONENT_TYPES["uint8"]},
        "values": {"bufferView": model.add_buffer_view(np.array([1, 0, 0], "<f4"))},
    }
    position_accessor = model.add_accessor(TRIANGLE * 32767, "<i2", normalized=True)
    target_accessor = model.declare_accessor(sparse=sparse)
    model.set_scene(
        [{"attributes": {"POSITION": position_accessor}, "targets": [{"POSITION": target_accessor}]}]
    )
    document, read_floats = open_glb(deform_model(tmp_path, model, apply_quadratic_bend))
    assert np.allclose(read_floats(position_accessor), apply_quadratic_bend(TRIANGLE)[0])
    assert read_floats(target_accessor).tolist() == [[0, 0, 0], [1, 0, 1], [0, 0, 0]]
    for accessor in document["accessors"]:
        assert "sparse" not in accessor
        assert "normalized" not in accessor


def test_skinned_mesh_is_read_and_deformed_in_default_pose(tmp_path):
    model = GltfBuilder()
    attributes = {
        "POSITION": model.add_accessor(TRIANGLE),
        "JOINTS_0": model.add_accessor([[0, 1, 0, 0]] * 3, "u1"),
        "WEIGHTS_0": model.add_accessor([[1, 0, 0, 0], [0.5, 0.5, 0, 0], [0, 1, 0, 0]]),
    }
    inverse_bind_matrices = np.array([np.eye(4)] * 2)
    inverse_bind_matrices[1, 3, 2] = -1
    nodes = [
        {"mesh": 0, "skin": 0, "translation": [9, 9, 9]},
        {},
        {"translation": [0, 0, 6], "scale": [1, 1, 2]},
    ]
    skin = {"joints": [1, 2], "inverseBindMatrices": model.add_accessor(inverse_bind_matrices)}
    model.set_scene([{"attributes": attributes}], nodes, skins=[skin])
    skinned_vertices = np.array([[0, 0, 0], [1, 0, 2], [0, 1, 4.0]])
    assert np.allclose(read_model(tmp_path, model).vertices, skinned_vertices)
    posed_shape = read_shape(deform_model(tmp_path, model, apply_quadratic_bend))
    assert np.allclose(posed_shape.vertices, apply_quadratic_bend(skinned_vertices)[0])


@pytest.mark.parametrize(("mode", "indices"), [(4, [0, 1, 2, 0, 2, 3]), (5, [0, 1, 3, 2]), (6, [0, 1, 2, 3])])
@pytest.mark.parametrize("x_scale", [1, -1])
def test_winding_is_counterclockwise_for_lists_strips_and_fans(tmp_path, mode, indices, x_scale):
    model = GltfBuilder()
    primitive = {
        "attributes": {"POSITION": model.add_accessor([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]])},
        "indices": model.add_accessor(indices, "u1"),
        "mode": mode,
    }
    model.set_scene([primitive], [{"mesh": 0, "scale": [x_scale, 1, 1]}])
    assert compute_signed_areas(read_model(tmp_path, model)).tolist() == [0.5, 0.5]


def test_non_default_scene_is_deformed_but_contributes_no_faces(tmp_path):
    model = GltfBuilder()
    model.set_scene(nodes=[{"mesh": 0}, {"mesh": 0}], scenes=[{"nodes": [0]}, {"nodes": [1]}], scene=1)
    shape = read_shape(deform_model(tmp_path, model, make_affine_map(translation=1)))
    assert shape.faces.tolist() == [[3, 4, 5]]
    assert np.array_equal(shape.vertices, np.vstack([TRIANGLE + 1] * 2))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"extensionsUsed": ["EXT_mesh_gpu_instancing"]}, "EXT_mesh_gpu_instancing"),
        ({"asset": {"version": "1.0"}}, "glTF 1.0"),
        ({"nodes": [{"mesh": 0, "children": [1]}, {"children": [0]}]}, "form a cycle"),
        ({"nodes": [{"children": [2]}, {"children": [2]}, {"mesh": 0}]}, "two parents"),
        ({"nodes": [{"mesh": -1}]}, "invalid glTF"),
        ({"accessors": [FLOAT_VEC3 | {"count": 4, "bufferView": 0}]}, "is truncated"),
        ({"accessors": [FLOAT_VEC3 | {"count": 10**10}]}, "limit"),
        ({"accessors": [FLOAT_VEC3 | {"count": 10**7}]}, "has no bufferView"),
    ],
)
def test_invalid_document_error_states_cause(tmp_path, members, message):
    model = GltfBuilder().set_scene()
    model.document |= members
    with pytest.raises(InputError, match=message):
        read_model(tmp_path, model)


@pytest.mark.parametrize(
    "uri", ["../outside.bin", "%2E%2E/outside.bin", "link.bin", "https://example.invalid/a.bin", "\ud800.bin"]
)
def test_buffer_outside_model_directory_is_rejected(tmp_path, uri):
    model = GltfBuilder().set_scene()
    source = write_file(tmp_path / "model" / "a.gltf", model.to_gltf(uri))
    (source.parent / "link.bin").symlink_to(write_file(tmp_path / "outside.bin", model.binary))
    with pytest.raises(InputError, match="not a file in the model's directory"):
        read_shape(source)
