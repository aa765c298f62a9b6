"""Animation clips in glTF, and the materials that a conversion to glTF includes."""

import io
import os

import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation
from support.gltf_builder import build_full_featured_model
from support.gltf_player import GltfPlayer, build_rigged_arm
from support.round_trips import deform_file, make_affine_map, write_file
from support.shapes import compute_trimesh_volume, make_capped_tube

from iarap.formats.gltf.clip import AnimationClip
from iarap.formats.images import encode_png
from iarap.formats.shape_io import read_shape, write_clip, write_mesh
from iarap.geometry.mesh.core import Mesh

OBJ_WITH_MATERIALS = """mtllib materials/a b.mtl
v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\nvt 0 0\nvt 1 0\nvt 1 1\nvt 0 1
f 1/1 2/2 3/3
usemtl old wood
f 1/1 2/2 3/3 4/4
usemtl glass
f 1/2 3/3 4/4
"""
MTL_TEMPLATE = "\ufeffnewmtl glass\r\nKd 0 0.5 1\r\nd 0.25\r\nnewmtl old wood\r\nKd 0 0 0\r\nmap_Kd {}\r\n"
RED_IMAGE = Image.new("RGB", (4, 4), "red")
TUBE_LENGTH = 4


def build_rotation_clip(vertices, degrees, min_x):
    """Build a 1 s clip that rotates the `vertices` with x > `min_x` by `degrees` about z."""

    def compute_rotations(points, time):
        rotation_vectors = np.outer(points[:, 0] > min_x, [0, 0, time * degrees])
        return Rotation.from_rotvec(rotation_vectors, degrees=True)

    def compute_vertices(time):
        return compute_rotations(vertices, time).apply(vertices)

    def get_jacobian_function(time):
        return lambda points: compute_rotations(points, time).as_matrix()

    return AnimationClip(compute_vertices, get_jacobian_function, frame_count=25)


def write_rotation_clip(source, degrees, min_x=-np.inf):
    """Write a clip that rotates the vertices of the file `source` with x > `min_x` by `degrees`.

    Returns:
        The `AnimationClip`, a `GltfPlayer` of the output, and the `WriteResult`.
    """
    shape = read_shape(source)
    clip = build_rotation_clip(shape.vertices, degrees, min_x)
    result = write_clip(shape, clip, source.with_name("clip.glb"))
    return clip, GltfPlayer(result.paths[0]), result


@pytest.mark.parametrize("degrees", [20, 90, 180, 340])
def test_rotation_preserves_trajectory_and_volume_between_keyframes(tmp_path, degrees):
    mesh = make_capped_tube()
    source = write_mesh(*mesh, tmp_path / "tube.ply").paths[0]
    clip, player, _ = write_rotation_clip(source, degrees)
    rest_volume = compute_trimesh_volume(mesh)
    for time in (0, 0.1234, 0.5, 0.8765, 1):
        vertices = player.evaluate_attribute(time)
        assert np.abs(vertices - clip.compute_vertices(time)).max() < 0.001 * TUBE_LENGTH
        assert compute_trimesh_volume(Mesh(vertices, mesh.faces)) == pytest.approx(rest_volume, rel=0.003)
    weights = player.read_accessor(player.document["animations"][0]["samplers"][0]["output"])
    assert weights.min() == 0
    assert weights.max() == 1


@pytest.mark.parametrize(("min_x", "max_size_ratio"), [(-1, 3), (3, 1.7)])
def test_clip_size_is_small_multiple_of_input_size(tmp_path, min_x, max_size_ratio):
    source = write_mesh(*make_capped_tube(400), tmp_path / "tube.glb").paths[0]
    clip, player, result = write_rotation_clip(source, 90, min_x)
    assert result.paths[0].stat().st_size < max_size_ratio * source.stat().st_size
    assert np.allclose(player.evaluate_attribute(0.4), clip.compute_vertices(0.4), atol=0.004)


def test_clip_supports_instances_normals_and_existing_morph_targets(tmp_path):
    model = build_full_featured_model()
    model.document["nodes"][1] = {"mesh": 0, "matrix": np.diag([2.0, 3, 1, 1]).ravel().tolist()}
    model.document["meshes"][0]["weights"] = [0.0]
    model.document["nodes"][0]["rotation"] = Rotation.from_rotvec([1, 0, 0]).as_quat().tolist()
    source = write_file(tmp_path / "a.glb", model.to_glb())
    clip, player, result = write_rotation_clip(source, 120)
    assert np.allclose(player.evaluate_attribute(0.7), clip.compute_vertices(0.7), atol=0.003)

    rest_normals = GltfPlayer(source).evaluate_attribute(name="NORMAL")
    expected_normals = Rotation.from_euler("z", 84, degrees=True).apply(rest_normals)
    assert np.allclose(player.evaluate_attribute(0.7, "NORMAL")[:3], expected_normals[:3], atol=0.01)

    assert len(player.document["animations"]) == 1
    assert "the input's animations" in result.notes[-1]
    for channel in player.document["animations"][0]["channels"]:
        assert "matrix" not in player.document["nodes"][channel["target"]["node"]]


def test_clip_supports_skinned_mesh(tmp_path):
    source = write_file(tmp_path / "arm.glb", build_rigged_arm(make_capped_tube()).to_glb())
    clip, player, _ = write_rotation_clip(source, 60, min_x=2)
    assert np.allclose(player.evaluate_attribute(0.5), clip.compute_vertices(0.5), atol=0.004)


@pytest.mark.parametrize("texture", ["wood.png", "maps\\my wood.tga", "-clamp on wood.png"])
def test_clip_of_obj_embeds_materials_and_textures(tmp_path, texture):
    write_file(tmp_path / "materials/a b.mtl", MTL_TEMPLATE.format(texture))
    texture_filename = texture.replace("\\", "/").removeprefix("-clamp on ")
    RED_IMAGE.save(write_file(tmp_path / "materials" / texture_filename, b""))
    _, player, result = write_rotation_clip(write_file(tmp_path / "a.obj", OBJ_WITH_MATERIALS), 45)
    document = player.document

    primitives = document["meshes"][0]["primitives"]
    assert [len(player.read_accessor(primitive["indices"])) for primitive in primitives] == [3, 6, 3]
    assert "material" not in primitives[0]
    wood = document["materials"][primitives[1]["material"]]
    assert wood["pbrMetallicRoughness"]["baseColorFactor"] == [1] * 4
    assert wood["name"] == "old wood"
    glass = document["materials"][primitives[2]["material"]]
    assert glass["pbrMetallicRoughness"]["baseColorFactor"] == [0, 0.5, 1, 0.25]
    assert glass["alphaMode"] == "BLEND"

    image_data = player.read_buffer_view(document["images"][0]["bufferView"])
    assert Image.open(io.BytesIO(image_data)).tobytes() == RED_IMAGE.tobytes()
    assert len(result.paths) == 1


@pytest.mark.parametrize(
    ("texture", "expected_note"), [("../../private.png", "only refers"), ("absent.png", "missing")]
)
def test_texture_outside_model_directory_is_not_embedded(tmp_path, texture, expected_note):
    write_file(tmp_path / "private.png", encode_png(RED_IMAGE))
    write_file(tmp_path / "model/materials/a b.mtl", MTL_TEMPLATE.format(texture))
    source = write_file(tmp_path / "model/a.obj", OBJ_WITH_MATERIALS)
    result = deform_file(source, make_affine_map(), tmp_path / "b.glb")
    assert encode_png(RED_IMAGE) not in result.paths[0].read_bytes()
    assert expected_note in " ".join(result.notes)


def test_texture_with_non_utf8_filename_is_embedded(tmp_path):
    try:
        write_file(tmp_path / "materials" / os.fsdecode(b"caf\xe9.png"), encode_png(RED_IMAGE))
    except OSError, UnicodeError:
        pytest.skip("The file system accepts only Unicode file names.")
    write_file(tmp_path / "materials/a b.mtl", b"newmtl glass\nmap_Kd caf\xe9.png\n")
    source = write_file(tmp_path / "a.obj", OBJ_WITH_MATERIALS)
    result = deform_file(source, make_affine_map(), tmp_path / "b.glb")
    assert encode_png(RED_IMAGE) in result.paths[0].read_bytes()


def test_conversion_of_ply_embeds_texture(tmp_path):
    header = "ply\nformat ascii 1.0\ncomment TextureFile red.png\nelement vertex 3\n"
    header += "".join(f"property float {name}\n" for name in "xyzst")
    header += "element face 1\nproperty list uchar int vertex_indices\nend_header\n"
    write_file(tmp_path / "red.png", encode_png(RED_IMAGE))
    source = write_file(tmp_path / "a.ply", header + "0 0 0 0 0\n1 0 0 1 0\n0 1 0 0 1\n3 0 1 2\n")
    result = deform_file(source, make_affine_map(), tmp_path / "out/b.glb")
    texture = trimesh.load_mesh(result.paths[0]).visual.material.baseColorTexture
    assert texture.tobytes() == RED_IMAGE.tobytes()
