"""Tests of `iarap.geometry.patches`, mostly on the patches that `PatchSampler` builds with it."""

import igl
import numpy as np
import pytest
import torch
import trimesh
from scipy.spatial.transform import Rotation
from support.shapes import compute_sphere_sdf, make_bar, make_icosphere, make_plane

import iarap
from iarap.config.compose import build_config
from iarap.config.overrides import reject_unused_overrides
from iarap.geometry.arrays import compute_norms
from iarap.geometry.mesh.core import Mesh
from iarap.geometry.patches import energies
from iarap.geometry.patches.disks import DISTRIBUTION_SAMPLERS, sample_disk
from iarap.geometry.patches.level_sets import (
    NEWTON_TOLERANCE,
    find_narrow_band,
    project_to_level_sets,
    sample_band_points,
)
from iarap.geometry.patches.meshing import (
    compute_half_cotangents,
    compute_mean_edge_length,
    compute_off_level_fraction,
    find_opposite_edges,
)
from iarap.jobs.job import run_job
from iarap.models.fields.mesh import MeshField
from iarap.training.samplers.patches import PatchSampler, PatchSettings

CPU = torch.device("cpu")
ROTATION = torch.tensor(Rotation.from_rotvec([1, 2, -0.5]).as_matrix(), dtype=torch.float32)
SURFACE_ONLY = {"near": 0, "far": 0}  # settings that put all patches on the zero set


def build_sampler(field=None, mesh=None, pool=0, **settings):
    """Return a `PatchSampler` of `field`, which defaults to the unsigned distance field of `mesh`.

    `mesh` defaults to a sphere of radius 0.5.
    """
    mesh_field = MeshField(mesh or make_icosphere(3, 0.5), signed=False)
    return PatchSampler(field or mesh_field, mesh_field, PatchSettings(pool=pool, **settings), seed=0)


def sample_batch(sampler, rank=0, step=0):
    return next(sampler.iterate_batches(CPU, rank, step))


def sample_patches(field=None, **settings):
    return sample_batch(build_sampler(field, **settings)).patches


def compute_arap_energy(patches, mapped):
    return energies.compute_patch_energy(patches, mapped, energies.fit_patch_rotations(patches, mapped))


def compute_sphere_grid_sdf(points):
    """Return the SDF at `points` of spheres of radius 0.02 (smaller than a patch) at a spacing of 0.1."""
    return ((points + 0.05) % 0.1 - 0.05).norm(dim=1) - 0.02


def run_patch_study(*overrides, shape):
    return run_job(build_config(["model=patches", *overrides]), False, shape=shape)


@pytest.mark.parametrize("distribution", DISTRIBUTION_SAMPLERS)
@pytest.mark.parametrize("density", [3, 4, 5, 30, 100])
def test_disk_starts_at_the_origin_and_has_unit_radius(distribution, density):
    disk = sample_disk(density, distribution, np.random.default_rng(1))
    assert len(disk.points) == density
    assert not disk.points[0].any()
    assert compute_norms(disk.points).max() == pytest.approx(1)
    assert set(disk.triangles.ravel()) == set(range(density))


def test_half_cotangents_of_a_right_triangle_match_the_closed_form():
    cotangents, area = compute_half_cotangents(torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 1, 0]]))
    assert cotangents.tolist() == [0, 0.5, 0.5]
    assert area == 0.5


def test_cotangent_weights_match_libigl():
    rng = np.random.default_rng(0)
    disk = sample_disk(30, "uniform", rng)
    vertices = np.c_[disk.points, 0.1 * rng.normal(size=30)]
    edges, opposite_edges = find_opposite_edges(disk.triangles)
    cotangents, _ = compute_half_cotangents(torch.tensor(vertices[disk.triangles]))
    weights = np.bincount(opposite_edges.ravel(), cotangents.flatten())
    assert np.allclose(weights, igl.cotmatrix(vertices, disk.triangles).toarray()[tuple(edges.T)])


@pytest.mark.parametrize("gradient_norm", [0.001, 1, 1000])
def test_patches_lie_on_their_level_sets_at_any_gradient_norm(gradient_norm):
    field = iarap.CallableField(lambda points: gradient_norm * compute_sphere_sdf(points))
    patches = sample_patches(field, density=12, far=0)
    radii = patches.vertices.norm(dim=2)
    assert torch.allclose(radii, radii[:, :1], atol=1e-5)
    assert radii[192:, 0].std() > 0.02  # the patches off the surface have distinct levels
    assert torch.allclose(patches.levels / gradient_norm, radii[:, 0] - 0.5, atol=1e-5)


@pytest.mark.parametrize(("radius", "density"), [(0.003, 4), (0.03, 5), (0.03, 100), (0.2, 30)])
@pytest.mark.parametrize("distribution", ["linear", "uniform"])
def test_energy_is_independent_of_radius_and_density(radius, density, distribution):
    patches = sample_patches(
        mesh=make_plane(), radius=radius, density=density, distribution=distribution, **SURFACE_ONLY
    )
    mapped = 1.1 * patches.vertices @ ROTATION
    assert torch.allclose(compute_arap_energy(patches, mapped), torch.tensor(0.01), rtol=0.02)


def test_rigid_motion_of_curved_patches_has_zero_energy():
    patches = sample_patches(radius=0.2, density=7)
    mapped = patches.vertices @ ROTATION.T + 0.3
    assert torch.allclose(energies.fit_patch_rotations(patches, mapped), ROTATION, atol=2e-3)
    assert compute_arap_energy(patches, mapped).max() < 1e-5


def test_eq_7_penalizes_incorrect_per_vertex_rotations():
    patches = sample_patches(mesh=make_plane(), **SURFACE_ONLY)
    rotation = torch.diag(torch.tensor([-1.0, -1, 1]))  # by 180 degrees
    rotations = rotation.expand(*patches.vertices.shape, 3)
    unrotated_energies = energies.compute_patch_energy(patches, patches.vertices, rotations)
    assert torch.allclose(unrotated_energies, torch.tensor(4.0))
    assert energies.compute_patch_energy(patches, patches.vertices @ rotation, rotations).max() < 1e-8


def test_area_changes_of_a_stretched_plane_match_the_closed_form():
    patches = sample_patches(mesh=make_plane(), **SURFACE_ONLY)
    mapped = patches.vertices * torch.tensor([2, 0.75, 9]) @ ROTATION
    assert torch.allclose(energies.compute_area_changes(patches, mapped), torch.tensor(0.5), atol=1e-3)


def test_volume_changes_of_a_linear_map_match_its_determinant():
    mapped = energies.build_volume_stencil(torch.rand(5, 3)) * torch.tensor([1, 2, 0.75]) @ ROTATION
    assert torch.allclose(energies.compute_volume_changes(mapped), torch.tensor(0.5), atol=1e-3)


@pytest.mark.parametrize("pool", [0, 2000])
def test_batches_depend_on_step_and_rank_and_are_reproducible(pool):
    sampler = build_sampler(pool=pool)
    first = sample_batch(sampler).patches.vertices
    next_step = sample_batch(sampler, step=1).patches.vertices
    next_rank = sample_batch(sampler, rank=1).patches.vertices
    assert not torch.equal(first, next_step)
    assert not torch.equal(first, next_rank)
    assert torch.equal(sample_batch(build_sampler(pool=pool), step=1).patches.vertices, next_step)


def test_closed_mesh_with_inverted_faces_has_interior_points():
    vertices, faces = make_icosphere(3, 0.5)
    interior = sample_batch(build_sampler(mesh=Mesh(vertices, faces[:, ::-1]))).interior
    assert len(interior) == PatchSettings.interior
    assert interior.norm(dim=1).max() < 0.5


def test_open_mesh_has_no_interior_points():
    assert not len(sample_batch(build_sampler(mesh=make_plane())).interior)


def test_algorithm_1_samples_lie_on_the_zero_set():
    patches = sample_patches(iarap.CallableField(compute_sphere_sdf), sampler="rejection", **SURFACE_ONLY)
    assert compute_sphere_sdf(patches.centres).abs().max() < 1e-5


def test_narrow_band_rejects_a_field_without_a_zero_set():
    with pytest.raises(iarap.InputError, match="too little surface"):
        find_narrow_band(lambda points: torch.ones(len(points)), 0.01, torch.Generator())


def test_marching_cubes_patches_lie_on_their_level_sets():
    field = iarap.CallableField(compute_sphere_sdf)
    patches = sample_patches(field, discretisation="marching_cubes", resolution=32, levels=[0.2])
    assert np.allclose(patches.levels.unique(), [0, 0.2])
    assert torch.allclose(patches.vertices.norm(dim=2), 0.5 + patches.levels[:, None], atol=2e-3)


def test_patch_error_is_bounded_by_the_sagitta_of_an_edge():
    sampler = build_sampler(iarap.CallableField(compute_sphere_sdf), radius=0.1)
    mean_error, max_error = sampler.compute_patch_errors(CPU).values()
    sagitta = (0.1 * np.sqrt(3)) ** 2 / (8 * 0.5)
    assert 0 < mean_error < max_error <= 1.01 * sagitta


@pytest.mark.parametrize("retries", [0, 3])
def test_oversized_patches_are_projected_onto_the_surface(retries):
    field = iarap.CallableField(compute_sphere_grid_sdf, [[-2] * 3, [2] * 3], "negative")
    patches = sample_patches(
        field, sampler="rejection", retries=retries, radius=0.06, density=30, projections=5, **SURFACE_ONLY
    )
    assert compute_off_level_fraction(field.evaluate_with_gradient, patches, 1e-5) == 0
    sphere_indices = (patches.vertices / 0.1).round()
    is_on_one_sphere = (sphere_indices == sphere_indices[:, :1]).flatten(1).all(1)
    if retries:
        assert is_on_one_sphere.all()
    else:
        assert is_on_one_sphere.float().mean() < 0.5
    assert compute_arap_energy(patches, patches.vertices @ ROTATION).isfinite().all()


def test_retries_shrink_only_the_patches_that_fail():
    settings = {"mesh": make_bar(), "radius": 0.1, "density": 30, **SURFACE_ONLY}
    original = sample_patches(retries=0, **settings)
    retried = sample_patches(retries=3, **settings)
    plane_distances = torch.tensor([1, 0.15, 0.15]) - original.centres.abs()
    is_far_from_edges = plane_distances.median(1).values > 0.1
    assert is_far_from_edges.any()
    assert torch.equal(original.vertices[is_far_from_edges], retried.vertices[is_far_from_edges])
    assert compute_mean_edge_length(retried) < compute_mean_edge_length(original)


def test_projection_converges_where_undamped_newton_oscillates():
    field = iarap.CallableField(lambda points: (20 * points[:, 0]).atan())
    points = torch.tensor([[0.3, 0, 0]])
    projected = project_to_level_sets(field.evaluate_with_gradient, points, 0.0, step_count=12, max_step=1.0)
    assert projected.abs().max() < NEWTON_TOLERANCE


@pytest.mark.parametrize("gradient_norm", [0.5, 1, 5])
def test_rejection_samples_are_uniform_within_the_threshold(gradient_norm):
    def evaluate_plane(points):
        return gradient_norm * (points[:, 2] - 0.31)

    threshold = 0.01
    generator = torch.Generator().manual_seed(0)
    band = find_narrow_band(evaluate_plane, threshold, generator)
    points = sample_band_points(evaluate_plane, 20_000, band, generator)
    coordinates = torch.stack([points[:, 0], points[:, 1], evaluate_plane(points) / threshold])
    probabilities = torch.linspace(0, 1, 9)
    assert torch.allclose(coordinates.quantile(probabilities, 1), 2 * probabilities[:, None] - 1, atol=0.03)


@pytest.mark.parametrize("radius", [0.003, 0.03, 0.06])
def test_eq_7_without_area_normalization_scales_with_the_squared_radius(radius):
    patches = sample_patches(mesh=make_plane(), radius=radius, per_area=False)
    assert torch.allclose(patches.stiffness, torch.tensor((radius / 0.03) ** 2))


@pytest.mark.parametrize("discretization", ["patches", "marching_cubes"])
def test_both_discretizations_have_the_same_vertex_count(discretization):
    settings = {"density": 30, "surface": 10, "resolution": 16, **SURFACE_ONLY}
    patches = sample_patches(mesh=make_icosphere(), discretisation=discretization, **settings)
    assert patches.vertices.numel() == 10 * 30 * 3


@pytest.mark.parametrize("distribution", ["uniform", "linear"])
def test_figure_10_study_matches_the_edge_length_and_vertex_count_of_marching_cubes(distribution):
    field = iarap.CallableField(compute_sphere_sdf)
    metrics = run_patch_study("data.resolution=32", f"data.distribution={distribution}", shape=field).metrics
    assert metrics["patch_edge"] == pytest.approx(metrics["cubes_edge"], rel=0.005)
    assert metrics["vertices"] == pytest.approx(len(field.extract(32).vertices), abs=30)
    assert metrics["off_level"] == 0


def test_patch_study_writes_patches_in_input_coordinates_and_an_image(tmp_path):
    shape = make_icosphere(4, 5.0).transform_vertices(lambda vertices: vertices + 100)
    overrides = ["match_cubes=false", "data.surface=7", "data.near=0", "data.far=0", "data.radius=0.08"]
    run_patch_study(*overrides, f"out={tmp_path}/patches.ply", f"run={tmp_path}/run", shape=shape)
    output = trimesh.load(tmp_path / "patches.ply", process=False)
    vertices = output.vertices.reshape(7, 30, 3)
    assert np.allclose(np.linalg.norm(vertices - 100, axis=2), 5, atol=0.01)
    assert np.allclose(np.linalg.norm(vertices - vertices[:, :1], axis=2).max(1), 0.5, rtol=0.03)
    assert output.body_count == 7
    assert (tmp_path / "run/picture.png").exists()


def test_patch_study_rejects_a_radius_that_match_cubes_overrides():
    with pytest.raises(iarap.InputError, match="match_cubes=false"):
        reject_unused_overrides(["data.radius"], build_config(["model=patches", "data.radius=0.1"]))
