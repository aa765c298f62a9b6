"""Tests of loading, measuring and validating the inputs of a morph."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support.shapes import compute_sphere_sdf, make_bar, make_icosphere, make_plane

import iarap
from iarap.geometry.grids import sample_distance_grid
from iarap.geometry.isosurface import RegularGrid
from iarap.geometry.mesh.mass_properties import (
    compute_mass_properties,
    compute_outline_distances,
    compute_signed_volume,
    extract_closed_zero_set,
    split_loops,
)
from iarap.geometry.mesh.topology import is_closed
from iarap.morphing import inputs
from iarap.morphing.inputs import load_boundary_mesh, simulate_noisy_scan

SQUARE = np.array([[-1.0, -1], [1, -1], [1, 1], [-1, 1]])
SPHERE_VOLUME = np.pi / 6  # at radius 0.5


def test_mass_properties_are_accurate_far_from_origin():
    bar = make_bar().transform_vertices(lambda points: points + 1e6)
    volume, centroid, covariance = compute_mass_properties(bar)
    assert volume == pytest.approx(0.18)
    assert centroid == pytest.approx([1e6] * 3, abs=1e-7)
    assert np.allclose(covariance, np.diag([4, 0.09, 0.09]) / 12)


def test_nested_loop_is_hole_regardless_of_orientation():
    outline = load_boundary_mesh([SQUARE[::-1], 0.5 * SQUARE], [])
    assert compute_signed_volume(outline) == pytest.approx(3)
    assert len(split_loops(outline)) == 2
    points = np.array([[0, 0], [0.8, 0], [2, 2], [0.6, 0.6]])
    assert compute_outline_distances(outline, points) == pytest.approx([0.5, -0.2, 2**0.5, -(0.02**0.5)])


@pytest.mark.parametrize(
    ("mode", "background", "foreground"),
    [("L", "white", "black"), ("RGB", "black", "red"), ("RGBA", (0,) * 4, "black")],
)
def test_silhouette_is_loaded_in_pixels_with_y_up(tmp_path, mode, background, foreground):
    image = Image.new(mode, (60, 40), background)
    ImageDraw.Draw(image).rectangle([10, 0, 39, 9], foreground)
    image.save(tmp_path / "shape.png")
    area, centroid, _ = compute_mass_properties(load_boundary_mesh(tmp_path / "shape.png", []))
    assert area == pytest.approx(300, abs=1)
    assert centroid == pytest.approx([25, 35])


def test_coarse_distance_grid_preserves_sphere_volume():
    grid = RegularGrid.from_bounds(np.array([[-0.71] * 3, [0.7] * 3]), 0.08)
    distances = sample_distance_grid(grid, lambda points: np.linalg.norm(points, axis=1) - 0.5)
    mesh = extract_closed_zero_set(distances, grid.origin, grid.spacing)
    assert compute_signed_volume(mesh) == pytest.approx(SPHERE_VOLUME, rel=0.003)


@pytest.mark.parametrize(
    ("variant", "expected_note_count"),
    [("flipped_mesh", 0), ("point_cloud", 0), ("sdf", 0), ("mesh_with_hole", 1), ("nested_meshes", 1)],
)
def test_every_input_type_loads_as_closed_sphere(monkeypatch, variant, expected_note_count):
    monkeypatch.setattr(inputs, "DEFAULT_RESOLUTION", 30)
    vertices, faces = make_icosphere(3, 0.5)
    sources = {
        "flipped_mesh": (vertices, faces[:, ::-1]),
        "point_cloud": (vertices, 2 * vertices),
        "sdf": compute_sphere_sdf,
        "mesh_with_hole": (vertices, faces[1:]),
        "nested_meshes": (np.vstack([vertices, vertices / 2]), np.vstack([faces, faces + len(vertices)])),
    }
    notes = []
    mesh = load_boundary_mesh(sources[variant], notes)
    assert is_closed(mesh)
    assert len(notes) == expected_note_count
    assert compute_signed_volume(mesh) == pytest.approx(SPHERE_VOLUME, rel=0.02)


def test_noisy_scan_has_requested_noise_and_outward_normals():
    points, normals = simulate_noisy_scan(make_icosphere(4), 0.5, np.random.default_rng(0))
    diagonal = 12**0.5
    assert np.linalg.norm(points, axis=1).std() == pytest.approx(0.005 * diagonal, rel=0.05)
    assert np.einsum("ni,ni->n", points, normals).mean() > 0.95


@pytest.mark.parametrize(
    ("source", "target", "settings", "expected_message"),
    [
        (make_plane(), make_icosphere(), {}, "open surface with no inside"),
        (make_icosphere(), (make_plane().vertices, np.zeros((144, 3))), {}, "open surface with no inside"),
        (lambda points: points[:, 0] - 0.1, make_icosphere(), {}, "extends beyond the bounds"),
        (SQUARE, make_icosphere(), {}, "first shape is 2D and the second is 3D"),
        (SQUARE[:2], SQUARE, {}, "not a polygon"),
        (SQUARE * [1, 1e-7], SQUARE, {}, "too thin"),
        (SQUARE, SQUARE, {"landmarks": [[1, 0, 1, 0], [1, 0, 3, 0]]}, "landmark 2 is not on the second"),
        (SQUARE, SQUARE, {"landmarks": [[1, 0, 1]]}, "rows of 4 numbers"),
        (SQUARE, SQUARE, {"landmarks": [[1, 0, 1, 0]], "model": "nise"}, "not support landmarks"),
        (SQUARE, SQUARE, {"landmarks": [[1, 0, 1, 0]], "model": "eisenberger"}, "not support landmarks"),
        (SQUARE, SQUARE, {"landmarks": [[1, 0, 1, 0]], "study": {"landmarks": 2}}, "study.landmarks is 2"),
        (SQUARE, SQUARE, {"landmarks": [[1, 0, 1, 0]], "study": {"turn": 90}}, "study.turn=90"),
        (SQUARE, SQUARE, {"model": "transport", "study": {"seconds": 1}}, "is not trained"),
        (SQUARE, SQUARE, {"study": {"noise": 2}}, "study.noise must be 0 for 2D shapes, got 2"),
        (SQUARE, SQUARE, {"data": {"interior": 0}}, "data.interior"),
        (SQUARE, SQUARE, {"frames": 1}, "frames"),
    ],
)
def test_invalid_input_is_rejected_before_writing(
    tmp_path, monkeypatch, source, target, settings, expected_message
):
    monkeypatch.setattr(inputs, "DEFAULT_RESOLUTION", 24)
    with pytest.raises(iarap.InputError, match=expected_message):
        iarap.morph(source, target, run=tmp_path / "run", **settings)
    assert not list(tmp_path.iterdir())
