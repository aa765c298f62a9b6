"""Tests of the distortion and handle errors against closed forms and libigl."""

import igl
import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.shapes import make_icosphere, make_plane

from iarap.geometry.arrays import compute_norms
from iarap.geometry.mesh.core import Mesh
from iarap.metrics.distortion import compute_distortion
from iarap.metrics.handle_errors import compute_handle_errors


def test_distortion_of_a_uniform_scaling_matches_the_closed_form():
    mesh = make_icosphere(2)
    errors = compute_distortion(mesh, 1.1 * mesh.vertices)
    expected = {"volume": 33.1, "area": 21, "angle": 0, "strain": 10}
    assert {name: errors[name] for name in expected} == pytest.approx(expected, abs=1e-3)


def test_rigid_motion_far_from_the_origin_has_no_error():
    vertices, faces = make_icosphere(2, 1e-2)
    posed = Rotation.from_rotvec([1, 2, 3]).apply(vertices) - 1e6
    assert max(compute_distortion(Mesh(vertices + 1e6, faces), posed).values()) < 1e-3


def test_open_mesh_has_no_volume_and_matches_libigl():
    rest = make_plane()
    posed = rest.vertices + np.random.default_rng(0).normal(0, 0.02, rest.vertices.shape)
    edges = igl.edges(rest.faces)
    rest_lengths = compute_norms(np.diff(rest.vertices[edges], axis=1))
    length_changes = np.abs(compute_norms(np.diff(posed[edges], axis=1)) - rest_lengths)
    angle_changes = np.abs(igl.internal_angles(posed, rest.faces) - igl.internal_angles(*rest))
    errors = compute_distortion(rest, posed)
    assert errors["volume"] is None
    assert errors["edge"] == pytest.approx(100 * length_changes.mean() / rest_lengths.max())
    assert errors["angle"] == pytest.approx(np.degrees(angle_changes.mean()), rel=1e-5)


def test_two_sided_sheet_has_no_volume():
    vertices, faces = make_plane()
    assert compute_distortion(Mesh(vertices, np.vstack([faces, faces[:, ::-1]])), vertices)["volume"] is None


def test_handle_errors_are_the_mean_and_maximum_distance():
    errors = compute_handle_errors(np.array([[3.0, 4, 0], [1, 0, 0]]), np.zeros((2, 3)))
    assert errors == {"handle_mean": 3, "handle_max": 5}
