"""Schema validation of glTF documents: error messages, tolerated violations and exception propagation."""

import json
import re

import numpy as np
import pytest
from support.gltf_builder import build_full_featured_model
from support.gltf_player import build_rigged_arm
from support.round_trips import apply_quadratic_bend, deform_file, write_file
from support.shapes import make_capped_tube

from iarap.errors import InputError
from iarap.formats.errors import FileFormatError
from iarap.formats.gltf.clip import AnimationClip
from iarap.formats.output_writer import OutputWriter
from iarap.formats.shape_io import read_shape, write_clip

DELETE = object()
PRIMITIVE = "meshes[0].primitives[0]"


def write_modified_model(directory, json_path, value, model=None):
    """Write `model` to `directory` with `value` at `json_path`, and return the file path.

    `model` defaults to the full-featured sample model.
    """
    document = json.loads((model or build_full_featured_model()).to_gltf())
    keys = [int(key) if key.isdigit() else key for key in re.findall(r"\w+", json_path)]
    container = document
    for key in keys[:-1]:
        container = container[key]
    if value is DELETE:
        del container[keys[-1]]
    else:
        container[keys[-1]] = value
    return write_file(directory / "a.gltf", json.dumps(document))


def write_posed_glb(source):
    deform_file(source, apply_quadratic_bend, source.with_name("posed.glb"))


def write_converted_ply(source):
    deform_file(source, apply_quadratic_bend, source.with_name("posed.ply"))


def write_translation_clip(source):
    shape = read_shape(source)
    clip = AnimationClip(
        compute_vertices=lambda time: shape.vertices + time,
        get_jacobian_function=lambda time: lambda points: np.tile(np.eye(3), (len(points), 1, 1)),
        frame_count=2,
    )
    write_clip(shape, clip, source.with_name("clip.glb"))


@pytest.mark.parametrize(
    ("json_path", "value", "expected"),
    [
        ("accessors[3].count", "x", "a non-negative integer"),
        ("accessors[3].count", 2.5, "a non-negative integer"),
        ("accessors[0].componentType", 1, "one of 5120, 5121, 5122, 5123, 5125, 5126"),
        ("accessors[1].type", "VEC2", '"VEC3"'),
        ("accessors[1].count", 2, "the vertex count 3"),
        ("bufferViews[0].byteOffset", -4, "a non-negative integer"),
        ("bufferViews[0].byteStride", 4, "at least the element size of accessors[0] (12)"),
        ("buffers[0].uri", 7, "a string"),
        ("buffers[0].uri", "data:,A", "a base64 data URI"),
        ("meshes", "x", "an array"),
        (f"{PRIMITIVE}.attributes", None, "an object"),
        (f"{PRIMITIVE}.targets[0].NORMAL", 99, "an index into accessors (length 9)"),
        ("nodes[0].children[0]", 2, "an index into nodes (length 2)"),
        ("nodes[1].translation", [1, 2], "an array of 3 numbers"),
        ("nodes[1].rotation", [0, 0, "x", 1], "a quaternion of 4 finite numbers"),
    ],
)
def test_load_error_names_json_path_expectation_and_value(tmp_path, json_path, value, expected):
    source = write_modified_model(tmp_path, json_path, value)
    with pytest.raises(InputError) as error:
        read_shape(source)
    message = f"{source}: invalid glTF: {json_path}: expected {expected}, got {json.dumps(value)}."
    assert str(error.value).startswith(message)


def test_missing_member_error_names_object_and_member(tmp_path):
    source = write_modified_model(tmp_path, "bufferViews[1].byteLength", DELETE)
    with pytest.raises(
        InputError, match=r'bufferViews\[1\]: expected an object with the member "byteLength"'
    ):
        read_shape(source)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "JSON cannot be parsed"),
        ("[1]", "top level: expected an object"),
        ("[" * 10**6, "cannot be parsed"),
    ],
    ids=["syntax", "array", "nesting"],
)
def test_document_that_is_not_a_json_object_is_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_shape(write_file(tmp_path / "a.gltf", text))


@pytest.mark.parametrize("depth", [1000, 3000])
def test_deeply_nested_member_is_rejected(tmp_path, depth):
    source = write_modified_model(tmp_path, "extras", "PLACEHOLDER")
    source.write_text(source.read_text().replace('"PLACEHOLDER"', "[" * depth + "]" * depth))
    with pytest.raises(InputError, match="the JSON is nested"):
        write_posed_glb(source)


def test_long_value_is_truncated_in_error(tmp_path):
    with pytest.raises(InputError, match=r"got \[0, 1, 2, .{40,60}\.\.\."):
        read_shape(write_modified_model(tmp_path, "nodes[0].mesh", list(range(1000))))


@pytest.mark.parametrize(
    ("json_path", "value", "message"),
    [
        ("skins[0].joints", [], "skins[0].joints: expected a non-empty array"),
        ("skins[0].joints", [2, 3], "(JOINTS_0): expected indices below 2, got 2"),
        ("skins[0].joints", [2, 3, 4, 5], "count: expected at least the joint count 4, got 3"),
        (f"{PRIMITIVE}.attributes.WEIGHTS_0", DELETE, 'expected an object with the member "WEIGHTS_0"'),
    ],
)
def test_inconsistent_skin_is_rejected(tmp_path, json_path, value, message):
    source = write_modified_model(tmp_path, json_path, value, build_rigged_arm(make_capped_tube()))
    with pytest.raises(InputError, match=re.escape(message)):
        read_shape(source)


@pytest.mark.parametrize(
    ("json_path", "value", "run_operation"),
    [
        ("animations[0].channels[0].sampler", 1, write_posed_glb),
        ("animations[0].channels[0].target", "x", write_posed_glb),
        ("images", "x", write_posed_glb),
        (f"{PRIMITIVE}.attributes.TEXCOORD_0", -1, write_converted_ply),
        (f"{PRIMITIVE}.material", 0, write_converted_ply),
        ("meshes[0].weights", 0.5, write_translation_clip),
    ],
)
def test_invalid_member_is_rejected_only_by_operation_that_reads_it(
    tmp_path, json_path, value, run_operation
):
    source = write_modified_model(tmp_path, json_path, value)
    assert len(read_shape(source).vertices) == 6
    with pytest.raises(InputError, match=re.escape(f"{json_path}: expected")):
        run_operation(source)


def test_invalid_texture_is_rejected_when_materials_are_read(tmp_path):
    materials = [{"pbrMetallicRoughness": {"baseColorTexture": {"index": 0}}}]
    model = build_full_featured_model()
    model.document |= {"materials": materials, "textures": [{"source": 0}]}
    source = write_modified_model(tmp_path, "images", [{"uri": 5}], model)
    assignment = read_shape(source).to_polygon_mesh().materials
    with pytest.raises(FileFormatError, match=r"images\[0\]\.uri: expected a string, got 5"):
        assignment.read_materials(OutputWriter(source))


@pytest.mark.parametrize(
    ("json_path", "value"),
    [
        ("asset.version", 2),
        ("accessors[0].count", 3.0),
        ("accessors[0].sparse", None),
        ("accessors[6].type", "MAT3"),
        ("bufferViews[0].byteStride", 0),
        ("nodes[0].mesh", 0.0),
        ("nodes[0].name", None),
        ("nodes[0].rotation", [0, 0, 0, 0]),
        ("nodes[0].skin", 5),
        ("nodes[1].children", {}),
        ("nodes[1].scale", 2),
        (f"{PRIMITIVE}.attributes.TEXCOORD_1", -1),
        ("animations[0].channels[0].target.node", -1),
        ("materials", [None]),
    ],
)
def test_recoverable_specification_violation_is_accepted(tmp_path, json_path, value):
    expected = read_shape(write_file(tmp_path / "expected.glb", build_full_featured_model().to_glb()))
    source = write_modified_model(tmp_path, json_path, value)
    assert np.array_equal(read_shape(source).vertices, expected.vertices)
    write_posed_glb(source)
    write_converted_ply(source)
    write_translation_clip(source)


@pytest.mark.parametrize("error_type", [TypeError, AttributeError, KeyError, ValueError])
@pytest.mark.parametrize(
    ("function_name", "run_operation"),
    [
        ("scene.compute_local_matrix", read_shape),
        ("pose.deform_attributes", write_posed_glb),
        ("file.read_base_color_uvs", write_converted_ply),
        ("clip.fit_control_points", write_translation_clip),
    ],
)
def test_internal_error_propagates(tmp_path, monkeypatch, function_name, run_operation, error_type):
    injected_error = error_type("injected")

    def raise_error(*arguments):
        raise injected_error

    monkeypatch.setattr(f"iarap.formats.gltf.{function_name}", raise_error)
    source = write_file(tmp_path / "a.glb", build_full_featured_model().to_glb())
    with pytest.raises(error_type) as error:
        run_operation(source)
    assert error.value is injected_error
