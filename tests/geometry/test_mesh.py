"""Tests of `iarap.geometry.mesh`: topology, decimation, sampling, regions and queries."""

import pickle

import igl
import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation
from support.shapes import compute_trimesh_volume, concatenate_meshes, make_bar, make_icosphere, make_plane

from iarap.geometry.arrays import compute_norms
from iarap.geometry.mesh.core import Mesh, sample_surface
from iarap.geometry.mesh.decimation import decimate_mesh
from iarap.geometry.mesh.queries import TriangleTree, find_nearest_faces, transfer_points
from iarap.geometry.mesh.regions import Box, Sphere
from iarap.geometry.mesh.topology import is_closed, iterate_unique_edges
from iarap.handles.selections import evaluate_selection
from iarap.shapes.loading import load_shape

ROTATION = Rotation.from_rotvec([0.3, -1, 2])


def make_box(extents):
    box = trimesh.creation.box(extents)
    return Mesh(np.array(box.vertices), np.array(box.faces))


@pytest.fixture
def cube_tree():
    """The `TriangleTree` of the cube [-1, 1]^3."""
    return TriangleTree(make_box([2, 2, 2]))


def test_is_closed_identifies_vertices_by_position():
    sphere = make_icosphere(2)
    soup = Mesh(sphere.vertices[sphere.faces].reshape(-1, 3), np.arange(sphere.faces.size).reshape(-1, 3))
    assert is_closed(sphere)
    assert is_closed(soup)
    assert is_closed(make_bar())
    assert not is_closed(Mesh(sphere.vertices, sphere.faces[1:]))
    assert not is_closed(make_plane())


def test_unique_edges_match_libigl():
    faces = make_plane().faces
    edges = np.vstack(list(iterate_unique_edges(faces)))
    assert sorted(edges.tolist()) == sorted(igl.edges(faces).tolist())


def test_decimation_preserves_closedness_radius_and_volume_of_a_sphere():
    decimated = decimate_mesh(make_icosphere(5), 2000)
    assert 1000 < len(decimated.faces) < 3000
    assert is_closed(decimated)
    assert np.allclose(compute_norms(decimated.vertices), 1)
    assert compute_trimesh_volume(decimated) == pytest.approx(4.19, rel=0.03)


def test_surface_samples_are_proportional_to_area():
    _, normals = sample_surface(make_box([4, 1, 1]), 1800, np.random.default_rng(0))
    assert np.abs(normals[:, 0]).sum() == pytest.approx(200, abs=4)  # the two ends have 2 of 18 area units


@pytest.mark.parametrize(
    "region",
    [Sphere(np.array([0.3, 0.1, 0]), 0.001), Box(np.array([[0.299, 0.099, 0], [0.301, 0.101, 0]]))],
)
def test_region_selects_the_surface_between_vertices(region):
    points, _, centroid = evaluate_selection(region, load_shape(make_plane(2))).sample_points(1000)
    assert np.allclose(centroid, [0.3, 0.1, 0], atol=1e-6)
    assert len(points) == 1000
    assert np.allclose(points.mean(0), [0.3, 0.1, 0], atol=1e-4)


def test_triangle_tree_closest_points_match_the_projection_onto_a_cube(cube_tree):
    points = np.random.default_rng(0).uniform(-3, 3, (200, 3))
    points = points[np.abs(points).max(1) > 1]
    expected = points.clip(-1, 1)
    distances, _, closest_points = cube_tree.find_closest_points(points)
    assert np.allclose(closest_points, expected)
    assert np.allclose(distances, compute_norms(points - expected))


def test_triangle_tree_finds_the_closest_cube_corner(cube_tree):
    points = np.array([[2.0, 0.9, -0.8], [-0.7, -3, 0.9]])
    assert np.array_equal(cube_tree.mesh.vertices[cube_tree.find_closest_vertices(points)], np.sign(points))


def test_triangle_tree_casts_rays_onto_the_first_face(cube_tree):
    origins = np.tile([0.3, 0.1, 5.0], (2, 1))
    face_indices, parameters = cube_tree.cast_rays(origins, np.array([[0, 0, -2.0], [0, 0, 1]]))
    hit_corners = cube_tree.mesh.vertices[cube_tree.mesh.faces[face_indices[0]]]
    assert (hit_corners[:, 2] == 1).all()
    assert parameters[0] == pytest.approx(2)
    assert face_indices[1] == -1


def test_unpickled_triangle_tree_separates_interior_from_exterior(cube_tree):
    tree = pickle.loads(pickle.dumps(cube_tree))
    signs = tree.estimate_signs(np.array([[0.2, -0.5, 0.9], [1.1, 0, 0]]), np.random.default_rng(0))
    assert signs.tolist() == [-1, 1]


def test_find_nearest_faces_handles_mixed_face_sizes():
    ground = make_plane(2).transform_vertices(lambda vertices: 50 * vertices - [0, 0, 1.5])
    mesh = concatenate_meshes(make_icosphere(4), ground)
    sphere_faces = np.random.default_rng(0).integers(len(mesh.faces) - 2, size=40)
    expected = np.append(sphere_faces, len(mesh.faces) - 1)
    points = np.vstack([1.001 * mesh.vertices[mesh.faces[expected]].mean(1), [0, 0, 0]])
    face_indices, _ = find_nearest_faces(mesh, points, 0.01)
    assert face_indices.tolist() == [*expected, -1]


def test_transfer_points_preserves_barycentrics_and_offset_length():
    triangle = np.array([[0.0, 0, 0], [1, 0, 0], [0, 1, 0]])
    posed_triangle = ROTATION.apply(3 * triangle) + 5
    transferred = transfer_points(np.array([[0.2, 0.3, 0.1]]), triangle[None], posed_triangle[None])
    assert np.allclose(transferred, ROTATION.apply([0.6, 0.9, 0.1]) + 5)


def test_transfer_points_reproduces_a_rotation_at_any_offset():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(50, 3))
    triangles = rng.normal(size=(50, 3, 3))
    posed_triangles = ROTATION.apply(triangles.reshape(-1, 3)).reshape(-1, 3, 3)
    assert np.allclose(transfer_points(points, triangles, posed_triangles), ROTATION.apply(points))
