"""Tests of the Eisenberger baseline against closed-form results."""

import math

import numpy as np
import pytest
import torch
from support.shapes import make_icosphere

import iarap
from iarap.geometry.mesh.mass_properties import compute_signed_volume
from iarap.morphing.baselines.eisenberger import (
    DOMAIN_HALF_WIDTH,
    EisenbergerMotion,
    compute_prior_stds,
    compute_sine_basis_velocity,
    compute_soft_correspondences,
)
from iarap.morphing.endpoints import MorphEndpoints
from iarap.morphing.metrics import compute_mean_surface_distance

ANGLES = np.linspace(0, 2 * np.pi, 120, endpoint=False)
CIRCLE = np.c_[np.cos(ANGLES), np.sin(ANGLES)]
FAST_OVERRIDES = (
    "model=eisenberger",
    "model.frequencies=6",
    "model.samples=300",
    "morph.resolution=64",
    "frames=3",
    "steps=10",
)


def sample_coefficients_and_points(dimensions):
    torch.manual_seed(0)
    coefficients = torch.randn_like(EisenbergerMotion(dimensions, frequencies=4).coefficients).double()
    points = DOMAIN_HALF_WIDTH * (2 * torch.rand(40, dimensions).double() - 1)
    return coefficients, points


def test_first_basis_function_is_single_vortex():
    points = torch.tensor([[0.0, 0], [DOMAIN_HALF_WIDTH / 2, 0], [0, DOMAIN_HALF_WIDTH]])
    speed = math.pi / (2 * DOMAIN_HALF_WIDTH)
    expected = torch.tensor([[0, 0], [0, speed / math.sqrt(2)], [-speed, 0]])
    assert torch.allclose(compute_sine_basis_velocity(torch.ones(1, 1, 1), points), expected, atol=1e-6)


@pytest.mark.parametrize("dimensions", [2, 3])
def test_velocity_is_divergence_free(dimensions):
    coefficients, points = sample_coefficients_and_points(dimensions)
    velocities = compute_sine_basis_velocity(coefficients, points.requires_grad_())
    derivatives = []
    for axis in range(dimensions):
        (gradients,) = torch.autograd.grad(velocities[:, axis].sum(), points, retain_graph=True)
        derivatives.append(gradients[:, axis])
    jacobian_diagonals = torch.stack(derivatives)
    assert jacobian_diagonals.sum(0).abs().max() < 1e-10
    assert jacobian_diagonals.abs().mean() > 1


@pytest.mark.parametrize("dimensions", [2, 3])
def test_velocity_is_tangent_to_domain_boundary(dimensions):
    coefficients, points = sample_coefficients_and_points(dimensions)
    for axis in range(dimensions):
        boundary_points = points.clone()
        boundary_points[:, axis] = DOMAIN_HALF_WIDTH * points[:, axis].sign()
        velocities = compute_sine_basis_velocity(coefficients, boundary_points)
        assert velocities[:, axis].abs().max() < 1e-10
        assert velocities.abs().max() > 1


def test_prior_variance_decreases_with_frequency():
    scaled_variances = compute_prior_stds(frequency_count=2, dimensions=2).square() * math.pi**2
    assert torch.allclose(scaled_variances, 1 / torch.tensor([[2.0, 5], [5, 8]]))


@pytest.mark.parametrize(
    ("is_symmetric", "expected_weights", "expected_matches"),
    [
        (False, [0.5, 1.5], [1, 3, 5 / 3, 1]),
        (True, [0.75, 1.25], [5 / 3, 1, 1.8, 0.6]),  # the second target is the nearest to both points
    ],
)
def test_soft_correspondences_weight_nearest_points(is_symmetric, expected_weights, expected_matches):
    points = torch.tensor([[0.0, 0], [2, 0]])
    targets = torch.tensor([[1.0, 3], [2, 0]])
    weights, matches = compute_soft_correspondences(points, targets, 0.2, is_symmetric)
    assert weights.tolist() == pytest.approx(expected_weights, abs=1e-4)
    assert matches.flatten().tolist() == pytest.approx(expected_matches, abs=1e-4)


def test_random_flow_preserves_sphere_volume():
    sphere = make_icosphere(4, 0.5)
    motion = EisenbergerMotion(dimensions=3, frequencies=2, substeps=16)
    motion.coefficients.normal_(0, 0.06, generator=torch.Generator().manual_seed(0))
    advected = motion.advect_mesh(1.0, MorphEndpoints([sphere, sphere], resolution=8, allow_rotation=False))
    assert np.linalg.norm(advected.vertices - sphere.vertices, axis=1).mean() > 0.1
    assert compute_signed_volume(advected) == pytest.approx(compute_signed_volume(sphere), rel=2e-3)


def test_morph_between_equal_shapes_is_static():
    ellipse = CIRCLE * [1, 0.5]
    result = iarap.morph(ellipse, ellipse, *FAST_OVERRIDES)
    assert max(compute_mean_surface_distance(mesh, result.meshes[0]) for mesh in result.meshes) < 0.2


def test_disk_to_ellipse_preserves_connectivity_and_round_trips(tmp_path):
    result = iarap.morph(CIRCLE, CIRCLE * [3, 4 / 3] + [5, 0], *FAST_OVERRIDES)
    assert np.allclose(result.meshes[0].vertices, CIRCLE)
    assert all(np.array_equal(mesh.faces, result.meshes[0].faces) for mesh in result.meshes)
    assert result.metrics["end_error"] < 0.3
    assert result.metrics["raw_volume_drift"] < 0.2

    iarap.save(result.morph, tmp_path / "morph.safetensors")
    loaded = iarap.load(tmp_path / "morph.safetensors")
    middle_vertices = result.meshes[1].vertices
    assert np.array_equal(loaded.extract(0.5, 256).vertices, middle_vertices)
    assert loaded(torch.from_numpy(middle_vertices), 0.5).abs().max() < 0.01
    assert loaded(torch.tensor([[2.5, 0]]), 0.5) < -1
