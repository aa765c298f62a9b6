"""The interior of defective meshes and point clouds, and the fit metrics that are measured against it."""

import pickle

import igl
import numpy as np
import pytest
import torch
import trimesh
from support.shapes import concatenate_meshes, make_bar, make_icosphere, make_plane, translate_mesh

import iarap
from iarap.geometry.mesh.core import EMPTY_FACES, Mesh, sample_surface
from iarap.geometry.mesh.mass_properties import compute_signed_volume
from iarap.geometry.mesh.topology import is_closed
from iarap.geometry.point_cloud.outliers import find_outliers
from iarap.metrics.fit_quality import measure_fit_quality
from iarap.morphing import inputs
from iarap.shapes.loading import load_shape

BAR = make_bar()
BAR_HALF_EXTENTS = np.array([1, 0.15, 0.15])
RIGHT_FACES = BAR.faces[BAR.vertices[BAR.faces].mean(1)[:, 0] > 0.3]
QUERY_POINTS = np.random.default_rng(0).uniform(-1, 1, (4000, 3)) * [1.2, 0.3, 0.3]
PANEL = Mesh(
    np.array([[-1, 0.15, 0], [1, 0.15, 0], [1, 1.4, 0], [-1, 1.4, 0]]), np.array([[0, 1, 2], [0, 2, 3]])
)
CUBE = Mesh(np.array(trimesh.creation.box().vertices), np.array(trimesh.creation.box().faces))


def compute_bar_sdf(points):
    offsets = points.abs() - points.new_tensor(BAR_HALF_EXTENTS)
    return offsets.clamp(min=0).norm(dim=1) + offsets.amax(1).clamp(max=0)


def is_inside(shape, points):
    return shape.solid.field.sample(shape.solid.normalization.normalize_points(np.array(points, float))) < 0


def assert_interior_matches_bar(shape, margin=0.001):
    """Assert that `shape` and the bar contain the same `QUERY_POINTS`, among those with |SDF| > `margin`."""
    distances = compute_bar_sdf(torch.from_numpy(QUERY_POINTS)).numpy()
    is_far = np.abs(distances) > margin
    assert np.array_equal(is_inside(shape, QUERY_POINTS[is_far]), distances[is_far] < 0)


def append_faces(mesh, faces):
    return Mesh(mesh.vertices, np.vstack([mesh.faces, faces]))


def sample_bar_cloud(defect=None):
    """Return points (6000, 3) on the bar and their normals, with the named `defect`."""
    rng = np.random.default_rng(0)
    points, normals = sample_surface(BAR, 6000, rng)
    match defect:
        case "no_normals":
            normals = EMPTY_FACES
        case "missing_points":
            points[::50] = np.nan
        case "nan_normals":
            normals[::100] = np.nan
        case "zero_normals":
            normals[::100] = 0
        case "some_flipped":
            normals[::100] *= -1
        case "unoriented":
            normals *= rng.choice([-1, 1], len(points))[:, None]
        case "camera_facing":
            normals *= np.sign(normals @ [1, 2, 3])[:, None]
    return points, normals


def measure_sdf_quality(sdf, source):
    return measure_fit_quality(iarap.CallableField(sdf, [[-2] * 3, [2] * 3]), load_shape(source).solid)


DUPLICATED_FACE_MESHES = {
    "partly_reversed": append_faces(BAR, RIGHT_FACES[:, ::-1]),
    "all_reversed": append_faces(BAR, BAR.faces[:, ::-1]),
    "same_winding": append_faces(BAR, np.roll(RIGHT_FACES, 1, 1)),
    "inverted": Mesh(BAR.vertices, np.vstack([BAR.faces[:, ::-1], RIGHT_FACES])),
    # The mirror image is the same surface, inverted, with its quads split along their other diagonals.
    "other_diagonals": concatenate_meshes(BAR, Mesh(BAR.vertices * [-1, 1, 1], BAR.faces)),
}


@pytest.mark.parametrize("name", DUPLICATED_FACE_MESHES)
def test_duplicate_faces_count_once(name):
    mesh = DUPLICATED_FACE_MESHES[name]
    shape = load_shape(mesh)
    assert_interior_matches_bar(shape)
    assert len(shape.solid.repair_notes) == 1
    assert "coincident faces" in shape.solid.repair_notes[0]
    if name != "inverted":
        assert compute_signed_volume(inputs.load_boundary_mesh(mesh, [])) == pytest.approx(0.18)


def test_solids_with_a_common_face_are_merged():
    shape = load_shape(concatenate_meshes(CUBE, translate_mesh(CUBE, [1, 0, 0])))
    assert is_inside(shape, [[0, 0, 0], [0.49, 0, 0], [0.51, 0.4, 0], [1.6, 0, 0]]).tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize(
    "panel",
    [
        PANEL,
        append_faces(PANEL, PANEL.faces[:, ::-1]),
        translate_mesh(PANEL, [0, -0.2, 0]),
        translate_mesh(PANEL, [0, 0.1, 0]),
    ],
    ids=["attached", "double_sided", "intersecting", "detached"],
)
def test_sheet_on_a_solid_is_thickened(panel):
    shape = load_shape(concatenate_meshes(BAR, panel))
    assert is_inside(shape, [[0, 1, 0.01], [0, 1, -0.01], [0, 0.1, 0.05], [0, 0.1, -0.05]]).all()
    assert not is_inside(shape, [[0, 1, 0.02], [0, 1, -0.02], [0, 0.2, 0.05], [0, 0.2, -0.05]]).any()
    assert "thickness" in shape.solid.repair_notes[-1]


def test_interior_of_a_solid_with_holes_on_a_ground_plane_is_preserved():
    vertices, faces = translate_mesh(make_icosphere(2, 0.2), [0, 0, 0.2])
    shape = load_shape(concatenate_meshes(Mesh(vertices, faces[4:]), make_plane()))
    points = [[0, 0, 0.2], [0.7, 0.7, 0], [0.5, 0, 0.1], [0, 0, -0.1]]
    assert is_inside(shape, points).tolist() == [1, 1, 0, 0]


def test_cracks_and_holes_are_not_sheets():
    corners = BAR.vertices[BAR.faces]
    shrunken_corners = (corners + 0.01 * (corners.mean(1, keepdims=True) - corners)).reshape(-1, 3)
    soup = load_shape((shrunken_corners, np.arange(len(shrunken_corners)).reshape(-1, 3)))
    assert soup.solid.repair_notes == []
    open_ended = load_shape((BAR.vertices, BAR.faces[corners[..., 0].min(1) < 1]))
    assert open_ended.solid.repair_notes == []


def test_morph_boundary_includes_a_thickened_sheet(monkeypatch):
    monkeypatch.setattr(inputs, "DEFAULT_RESOLUTION", 100)
    mesh = inputs.load_boundary_mesh(concatenate_meshes(BAR, PANEL), [])
    assert is_closed(mesh)
    assert mesh.vertices[:, 1].max() == pytest.approx(1.41, abs=0.02)


@pytest.mark.parametrize(
    ("defect", "expected_note"),
    [
        (None, ""),
        ("missing_points", ""),
        ("nan_normals", "60 of its points"),
        ("zero_normals", "60 of its points"),
        ("no_normals", "6,000 of its points"),
        ("some_flipped", "oriented outward"),
        ("unoriented", "oriented outward"),
        ("camera_facing", "oriented outward"),
    ],
)
def test_normals_are_estimated_and_oriented(defect, expected_note):
    shape = load_shape(sample_bar_cloud(defect))
    assert_interior_matches_bar(shape, margin=0.03)
    assert len(shape.solid.repair_notes) == (1 if expected_note else 0)
    assert expected_note in "".join(shape.solid.repair_notes)


@pytest.mark.parametrize("has_normals", [True, False])
@pytest.mark.parametrize("distribution", ["single", "uniform", "background"])
def test_outliers_are_excluded_from_the_solid(distribution, has_normals):
    rng = np.random.default_rng(1)
    points, normals = sample_bar_cloud()
    outliers_by_distribution = {
        "single": [[50, 0, 0]],
        "uniform": rng.uniform(-1, 1, (200, 3)),
        "background": 40 * make_icosphere(2).vertices,
    }
    outliers = outliers_by_distribution[distribution]
    normals = np.vstack([normals, rng.normal(size=np.shape(outliers))]) if has_normals else EMPTY_FACES
    shape = load_shape((np.vstack([points, outliers]), normals))
    assert_interior_matches_bar(shape, margin=0.03)
    assert "has outliers" in shape.solid.repair_notes[0]
    expected_scale = load_shape(sample_bar_cloud()).normalization.scale
    assert shape.normalization.scale == pytest.approx(expected_scale, rel=0.02)


def test_outliers_include_nearby_clusters_but_not_sparse_surface():
    rng = np.random.default_rng(0)
    points = sample_surface(BAR, 200_000, rng)[0]
    noise = rng.uniform(-1, 1, (20_000, 3)) * [1, 0.4, 0.4]
    is_off_surface = compute_bar_sdf(torch.from_numpy(noise)).abs().numpy() > 0.04
    is_detected = find_outliers(np.vstack([points, noise]))[len(points) :]
    assert (is_off_surface & ~is_detected).sum() <= 2
    is_kept = (points[:, 0] < 0) | (rng.random(len(points)) < np.exp(-3 * points[:, 0]))
    assert find_outliers(points[is_kept]).mean() < 0.002


def test_distant_component_of_equal_density_is_not_an_outlier():
    points, normals = sample_bar_cloud()
    shape = load_shape((np.vstack([points, np.add(points, [9, 0, 0])]), np.vstack([normals, normals])))
    assert is_inside(shape, [[0, 0, 0], [4, 0, 0], [9, 0, 0]]).tolist() == [1, 0, 1]
    assert not shape.solid.repair_notes


def test_point_cloud_winding_numbers_match_libigl_after_pickling():
    field = load_shape(sample_bar_cloud()).solid.field
    points = QUERY_POINTS[np.abs(field.sample(QUERY_POINTS)) > 0.03]
    expected = igl.fast_winding_number(field.points, field.normals, field.areas, points)
    restored = pickle.loads(pickle.dumps(field))
    assert restored.compute_winding_numbers(points) == pytest.approx(expected, abs=0.05)


def test_inward_normals_of_a_cavity_are_preserved():
    directions = make_icosphere(3).vertices
    shape = load_shape((np.vstack([directions, directions / 2]), np.vstack([directions, -directions])))
    assert is_inside(shape, [[0, 0, 0], [0.75, 0, 0]]).tolist() == [False, True]
    assert not shape.solid.repair_notes


@pytest.mark.parametrize(
    "source",
    [BAR, DUPLICATED_FACE_MESHES["partly_reversed"], sample_bar_cloud()],
    ids=["mesh", "duplicate_faces", "point_cloud"],
)
def test_fit_quality_measures_a_missing_part(source):
    exact = measure_sdf_quality(compute_bar_sdf, source)
    assert exact["wrong_side"] < 0.5
    assert exact["surface_max"] < 1e-4
    assert exact["warning"] is None
    truncated = measure_sdf_quality(
        lambda points: compute_bar_sdf(points).maximum(points[:, 0] - 0.3), source
    )
    assert truncated["wrong_side"] == pytest.approx(35, abs=3)
    assert "The fit is poor" in truncated["warning"]
    assert truncated["surface_max"] == pytest.approx(0.7, abs=0.01)


def test_fit_quality_warns_about_a_missing_sheet():
    metrics = measure_sdf_quality(compute_bar_sdf, concatenate_meshes(BAR, PANEL))
    assert "The fit is poor" in metrics["warning"]
    assert metrics["diagonal"] == pytest.approx(2.548, abs=0.001)


def test_fit_quality_ignores_interior_faces():
    metrics = measure_sdf_quality(compute_bar_sdf, concatenate_meshes(BAR, make_icosphere(2, 0.12)))
    assert metrics["warning"] is None
    assert metrics["surface_max"] < 1e-4
