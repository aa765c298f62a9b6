"""The arrays that the page receives: materials and textures from a file, and selection overlays."""

import io

import numpy as np
import pytest
from PIL import Image
from support.gltf_builder import TRIANGLE, GltfBuilder
from support.shapes import make_bar

from iarap.editor.display_mesh import DisplayMesh
from iarap.editor.handle_set import HandleSetItem, bind_entry
from iarap.editor.layers import build_selection_overlay, build_shape_layers
from iarap.formats.images import encode_png
from iarap.geometry.arrays import compute_norms
from iarap.geometry.mesh.core import compute_area_vectors
from iarap.geometry.mesh.regions import Box
from iarap.handles.constraints import Handle
from iarap.shapes.loading import load_shape

TRANSPARENT_RED_IMAGE = Image.new("RGBA", (2, 2), (255, 0, 0, 0))
# A pyramid whose faces have a texture (a), a corrupt texture (b), a color (c) and an undefined material (d).
PYRAMID_OBJ = (
    "mtllib a.mtl\n"
    "v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\nv 0 0 1\n"
    "vt 0.1 0.2\nvt 0.3 0.4\n"
    "usemtl a\nf 1/1 2/1 3/1 4/1\n"
    "usemtl b\nf 1/2 2/2 5/2\n"
    "usemtl c\nf 2/2 3/2 5/2\n"
    "usemtl d\nf 3/2 4/2 5/2\n"
)
PYRAMID_MTL = "newmtl a\nmap_Kd a.tga\nnewmtl b\nmap_Kd b.png\nnewmtl c\nKd 1 0 0\n"


def load_surface_layer(path):
    return build_shape_layers(DisplayMesh.from_shape(load_shape(path)))["surface"]


def read_first_texel(surface, material_group):
    image_file = surface["images"][material_group["imageIndex"]]
    return Image.open(io.BytesIO(image_file)).getpixel((0, 0))


def test_obj_surface_has_uv_seams_and_one_group_per_material(tmp_path):
    Image.new("RGB", (2, 2), "blue").save(tmp_path / "a.tga")
    (tmp_path / "b.png").write_text("not an image")
    (tmp_path / "a.mtl").write_text(PYRAMID_MTL)
    (tmp_path / "a.obj").write_text(PYRAMID_OBJ)
    surface = load_surface_layer(tmp_path / "a.obj")
    textured_group, *other_groups = surface["materialGroups"]
    assert textured_group["faceCount"] == 2
    assert read_first_texel(surface, textured_group) == (0, 0, 255)
    assert [group["color"] for group in other_groups] == [None, [1, 0, 0], None]
    assert [group["imageIndex"] for group in other_groups] == [None, None, None]
    assert surface["pointIndices"][surface["faces"][2]].tolist() == [0, 1, 4]
    assert np.allclose(surface["uvs"][surface["faces"][1:3, 0]], [[0.1, 0.2], [0.3, 0.4]])


@pytest.mark.parametrize("alpha_mode, expected_texel", [("OPAQUE", (255, 0, 0)), ("MASK", (255, 0, 0, 0))])
def test_glb_surface_has_embedded_texture_and_transformed_uvs(tmp_path, alpha_mode, expected_texel):
    builder = GltfBuilder()
    attributes = {
        "POSITION": builder.add_accessor(TRIANGLE),
        "TEXCOORD_0": builder.add_accessor(TRIANGLE[:, :2]),
    }
    texture = {
        "index": 0,
        "extensions": {"KHR_texture_transform": {"scale": [0.5, 0.25], "offset": [0.1, 0]}},
    }
    png_bytes = np.frombuffer(encode_png(TRANSPARENT_RED_IMAGE), np.uint8)
    builder.set_scene(
        [{"attributes": attributes, "material": 0}, {"attributes": attributes}],
        materials=[{"alphaMode": alpha_mode, "pbrMetallicRoughness": {"baseColorTexture": texture}}],
        textures=[{"source": 0}],
        images=[{"bufferView": builder.add_buffer_view(png_bytes)}],
    )
    (tmp_path / "a.glb").write_bytes(builder.to_glb())
    surface = load_surface_layer(tmp_path / "a.glb")
    untextured_group, textured_group = surface["materialGroups"]
    assert untextured_group["imageIndex"] is None
    assert read_first_texel(surface, textured_group) == expected_texel
    assert np.allclose(surface["uvs"][surface["faces"][1]], [[0.1, 1], [0.6, 1], [0.1, 0.75]])


def test_invalid_material_falls_back_to_default(tmp_path):
    builder = GltfBuilder()
    primitive = {"attributes": {"POSITION": builder.add_accessor(TRIANGLE)}, "material": 0}
    builder.set_scene([primitive], materials=[{"pbrMetallicRoughness": {"baseColorTexture": {"index": 7}}}])
    (tmp_path / "a.glb").write_bytes(builder.to_glb())
    surface = load_surface_layer(tmp_path / "a.glb")
    assert surface["materialGroups"] == [{"faceCount": 1, "color": None, "imageIndex": None}]


def test_overlay_has_exact_selected_area_on_coarse_faces():
    shape = load_shape(make_bar())
    handle = Handle("", Box(np.array([[0.03, -1, -1], [0.4, 1, 1]])))
    item = HandleSetItem(handle, bind_entry(handle, shape))
    overlay = build_selection_overlay(item, DisplayMesh.from_shape(shape))
    vertices = shape.mesh.vertices
    clipped_corners = np.einsum("nk,nki->ni", overlay["clippedWeights"], vertices[overlay["clippedIndices"]])
    triangles = np.vstack([vertices[overlay["faces"]], clipped_corners.reshape(-1, 3, 3)])
    area = compute_norms(compute_area_vectors(triangles)).sum()
    box_length = 0.37
    bar_perimeter = 1.2
    assert area == pytest.approx(box_length * bar_perimeter, rel=1e-4)
