"""Tests of morphs between two poses of one mesh."""

import numpy as np
import pytest
import torch
import trimesh
from scipy.spatial.transform import Rotation
from support.shapes import compute_trimesh_volume, make_capped_tube, make_icosphere, make_plane

import iarap
from iarap.errors import InputError
from iarap.formats.shape_io import read_shape
from iarap.geometry.arrays import compute_norms
from iarap.geometry.mesh.core import Mesh
from iarap.metrics.distortion import compute_distortion
from iarap.morphing.matched import fit_vertex_jacobians, has_vertex_correspondence


def bend_points(points, angle):
    """Bend the `points` beyond x = 1 along an arc that spans `angle` radians over a length of 3."""
    x, y, z = points.T
    radius = 3 / angle
    arc_angles = np.maximum(x - 1, 0) * angle / 3
    bent_x = np.minimum(x, 1) + (radius - y) * np.sin(arc_angles)
    bent_y = radius - (radius - y) * np.cos(arc_angles)
    return np.c_[bent_x, bent_y, z]


def test_matched_morph_bends_tube_and_preserves_volume_and_uvs(tmp_path):
    source = make_capped_tube()
    target = source.transform_vertices(lambda points: bend_points(points, np.pi))
    uvs = np.random.default_rng(0).random((len(source.vertices), 2))
    textured_source = trimesh.Trimesh(*source, visual=trimesh.visual.TextureVisuals(uvs), process=False)
    run_directory = tmp_path / "run"
    clip_path = tmp_path / "clip.glb"
    result = iarap.morph(textured_source, target, frames=5, steps=300, run=run_directory, clip=clip_path)

    frames = [read_shape(run_directory / f"frame_00{index}.ply").to_polygon_mesh() for index in range(5)]
    middle_vertices = frames[2].vertices
    is_static = source.vertices[:, 0] < 1
    assert all(np.allclose(frame.uvs.values, uvs, atol=1e-6) for frame in frames)
    assert np.array_equal(result.meshes[-1].vertices, target.vertices)
    assert compute_norms(middle_vertices - bend_points(source.vertices, np.pi / 2)).max() < 0.1
    assert compute_norms(middle_vertices - source.vertices)[is_static].max() < 0.01
    expected_volumes = np.linspace(compute_trimesh_volume(source), compute_trimesh_volume(target), 5)
    volumes = [compute_trimesh_volume(mesh) for mesh in result.meshes]
    assert volumes == pytest.approx(expected_volumes, rel=1e-4)

    loaded = iarap.load(run_directory / "morph.safetensors")
    assert np.allclose(loaded.extract(0.5).vertices, middle_vertices, atol=1e-5)
    assert loaded(torch.from_numpy(middle_vertices[100:200]), 0.5).abs().max() < 0.02
    iarap.extract(run_directory, tmp_path / "middle.obj", time=0.5)
    assert np.allclose(read_shape(tmp_path / "middle.obj").vertices, middle_vertices, atol=1e-4)
    assert trimesh.load_mesh(clip_path).visual.material.baseColorTexture


def test_open_mesh_morph_reproduces_similarity_transform_without_distortion():
    source = make_plane()
    rotation = Rotation.from_rotvec([2.5, 0, 0])
    target = source.transform_vertices(lambda points: 100 * rotation.apply(points) + 900)
    middle_vertices = iarap.morph(source, target, frames=3, steps=150).meshes[1].vertices
    assert np.allclose(middle_vertices.mean(0), 450)
    assert compute_distortion(source, middle_vertices)["angle"] < 0.5


def test_correspondence_rejects_reordered_soups_and_mirror_images():
    mesh = make_icosphere(1)
    soup = Mesh(mesh.vertices[mesh.faces].reshape(-1, 3), np.arange(mesh.faces.size).reshape(-1, 3))
    reordered_soup = Mesh(mesh.vertices[mesh.faces[::-1]].reshape(-1, 3), soup.faces)
    assert has_vertex_correspondence(mesh, mesh.transform_vertices(lambda points: 2 * points))
    assert has_vertex_correspondence(soup, soup.transform_vertices(lambda points: points + 1))
    assert not has_vertex_correspondence(soup, reordered_soup)
    assert not has_vertex_correspondence(mesh, mesh.transform_vertices(lambda points: points * [-1, 1, 1]))


def test_vertex_jacobians_recover_similarity_transform():
    plane = make_plane()
    matrix = 3 * Rotation.from_rotvec([0.3, 1, -2]).as_matrix()
    assert np.allclose(fit_vertex_jacobians(plane, plane.vertices @ matrix.T), matrix, atol=1e-6)


@pytest.mark.parametrize("options", [{"clip": "a.glb"}, {"model": "matched"}], ids=["clip", "model"])
def test_clip_and_matched_model_reject_meshes_with_different_faces(options):
    with pytest.raises(InputError, match="same faces"):
        iarap.morph(make_icosphere(1), make_icosphere(2), **options)
