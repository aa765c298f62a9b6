"""Posing point clouds through their reconstructed surface."""

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation
from support.shapes import (
    BEND_HANDLES,
    compute_trimesh_volume,
    concatenate_meshes,
    make_bar,
    make_capped_tube,
    make_plane,
    make_slab_handle,
    translate_mesh,
)

import iarap
from iarap.errors import InputError
from iarap.formats.shape_io import read_shape, write_mesh
from iarap.geometry.arrays import compute_norms, normalize_rows
from iarap.geometry.mesh.core import EMPTY_FACES, sample_surface
from iarap.geometry.point_cloud.outliers import fit_foreground_surfels
from iarap.shapes.loading import load_shape

BACKGROUND_RADIUS = 40


def sample_points(mesh, count=12_000):
    return sample_surface(mesh, count, np.random.default_rng(0))[0]


def add_scan_defects(points):
    """Return `points` with nonuniform density, a hole, noise, outliers, a dense cluster and a background.

    Returns:
        The modified points (N, 3), surface points first, and the number of surface points.
    """
    rng = np.random.default_rng(1)
    is_kept = rng.random(len(points)) < np.where(points[:, 0] > 0, 0.2, 1)
    is_kept &= compute_norms(points - [-0.4, 0.15, 0]) > 0.08
    surface = points[is_kept] + rng.normal(0, 0.001, (is_kept.sum(), 3))
    outliers = rng.uniform(-1.5, 1.5, (1500, 3))
    cluster = rng.normal([0, 0.6, 0], 0.01, (200, 3))
    background = BACKGROUND_RADIUS * normalize_rows(rng.normal(size=points.shape))
    return np.vstack([surface, outliers, cluster, background]), len(surface)


def mask_background(points):
    return compute_norms(points) > 0.75 * BACKGROUND_RADIUS


@pytest.fixture(scope="module")
def mesh_deformation():
    return iarap.deform(make_bar(), BEND_HANDLES).map


def test_defective_scan_matches_the_pose_of_its_mesh(mesh_deformation, tmp_path):
    points, surface_count = add_scan_defects(sample_points(make_bar(), 30_000))
    scan_path = write_mesh(points, EMPTY_FACES, tmp_path / "scan.xyz").paths[0]
    result = iarap.deform(scan_path, BEND_HANDLES, out=tmp_path / "posed.xyz", run=tmp_path / "run")
    assert not result.warning
    posed = read_shape(tmp_path / "posed.xyz").vertices
    expected = mesh_deformation.apply_to(points[:surface_count])
    assert compute_norms(posed[:surface_count] - expected).max() < 0.03
    is_background = mask_background(points)
    assert np.array_equal(posed[is_background], points[is_background])
    iarap.apply(tmp_path / "run", scan_path, tmp_path / "applied.xyz")
    assert (tmp_path / "applied.xyz").read_bytes() == (tmp_path / "posed.xyz").read_bytes()


def test_vertex_indices_select_input_points_and_normals_rotate(mesh_deformation, tmp_path):
    points, normals = sample_surface(make_bar(), 12_000, np.random.default_rng(0))
    is_tip = points[:, 0] > 0.8
    tip_handle = {
        "select": {"vertices": np.flatnonzero(is_tip).tolist()},
        "rotate": {"axis": [0, 0, 1], "degrees": 30},
        "translate": [-0.08, 0.45, 0],
    }
    result = iarap.deform((points, normals), [BEND_HANDLES["handles"][0], tip_handle])
    assert compute_norms(result.vertices - mesh_deformation.apply_to(points)).max() < 0.03
    assert result.mesh.vertices.shape == points.shape
    saved_normals = read_shape(result.save(tmp_path / "posed.ply").paths[0]).normals
    expected = Rotation.from_euler("z", 30, degrees=True).apply(normals[is_tip])
    assert np.median(compute_norms(saved_normals[is_tip] - expected)) < 0.01


def test_adjacent_limbs_move_independently():
    """Translating the tip of one tube does not displace a parallel tube that is 0.2 radii away."""
    base = translate_mesh(make_capped_tube(length=0.3, radius=0.5), [-0.2, 0.22, 0])
    tube = make_capped_tube(length=3)
    tube_points = sample_points(concatenate_meshes(tube, translate_mesh(tube, [0, 0.44, 0])), 40_000)
    points = np.vstack([tube_points[tube_points[:, 0] > 0.1], sample_points(base, 12_000)])
    tip = {"select": {"around": {"point": [3, 0.44, 0], "distance": 0.5}}, "translate": [-0.4, 1.4, 0]}
    result = iarap.deform(trimesh.PointCloud(points), [make_slab_handle(-1, 0.1), tip])
    motions = compute_norms(result.vertices - points)
    is_distal = points[:, 0] > 1.5
    assert motions[is_distal & (points[:, 1] < 0.22)].max() < 0.05
    assert motions[is_distal & (points[:, 1] > 0.22)].min() > 0.3


def test_open_sheet_bends_without_splitting():
    points = sample_points(make_plane())
    handles = [make_slab_handle(-2, -0.8), make_slab_handle(0.8, 2, translate=[-0.2, 0, 0.7])]
    posed = iarap.deform(points, handles).vertices
    neighbors = trimesh.PointCloud(points).kdtree.query(points, 8)[1][:, -1]
    stretches = compute_norms(posed - posed[neighbors]) / compute_norms(points - points[neighbors])
    assert np.abs(stretches - 1).max() < 0.25


@pytest.mark.parametrize("hole_radius", [0, 0.2])
def test_reconstructed_surface_has_the_volume_of_the_solid(hole_radius):
    sphere = trimesh.creation.icosphere(4)
    points = sample_points(sphere)
    shape = load_shape(points[compute_norms(points - [0, 0, 1]) > hole_radius])
    assert compute_trimesh_volume(shape.mesh) == pytest.approx(sphere.volume, rel=0.06)


@pytest.mark.parametrize(("point_count", "outlier_count"), [(400_000, 40_000), (40_000, 16_000)])
def test_foreground_excludes_uniform_outliers(point_count, outlier_count):
    sphere = normalize_rows(np.random.default_rng(0).normal(size=(point_count, 3)))
    outliers = np.random.default_rng(1).uniform(-1.3, 1.3, (outlier_count, 3))
    surfels, _ = fit_foreground_surfels(np.vstack([sphere, outliers]))
    assert (np.abs(compute_norms(surfels.points) - 1) > 0.1).mean() < 0.001
    assert len(surfels.points) > 20_000


def test_object_inside_a_closed_surface_is_reconstructed():
    enclosure = sample_points(trimesh.creation.box([3, 2, 2]), 40_000)
    vertices = load_shape(np.vstack([enclosure, sample_points(make_bar(), 6000)])).mesh.vertices
    is_on_bar = np.abs(vertices[:, 1:]).max(1) < 0.2
    assert is_on_bar.sum() > 1000


def test_animation_does_not_displace_the_background(tmp_path):
    points, _ = add_scan_defects(sample_points(make_bar()))
    result = iarap.deform(points, BEND_HANDLES, "animation.steps=5", clip=tmp_path / "clip.glb")
    is_background = mask_background(points)
    assert np.array_equal(result.animation.vertices_at(0.5)[is_background], points[is_background])
    assert np.allclose(read_shape(tmp_path / "clip.glb").vertices, points, atol=1e-4)


@pytest.mark.parametrize("points", [np.eye(3), np.ones((500, 3))])
def test_too_few_distinct_points_are_rejected(points):
    with pytest.raises(InputError, match="too few points"):
        iarap.deform(points, BEND_HANDLES)
