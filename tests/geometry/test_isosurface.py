"""Tests of zero set extraction on a narrow band."""

import numpy as np
import pytest
from support.shapes import compute_trimesh_volume

from iarap.geometry.arrays import compute_norms
from iarap.geometry.isosurface import extract_zero_set, run_marching_cubes
from iarap.geometry.mesh.topology import is_closed

BOUNDS = np.array([[-1.0] * 3, [1.0] * 3])


def compute_thin_feature_sdf(points):
    """Return the SDF at `points` of a sphere, a thin cylinder through it, and a disjoint small sphere."""
    axis_distances = np.hypot(points[:, 1] - 0.011, points[:, 2] + 0.013)
    cylinder = np.maximum(axis_distances - 0.02, np.abs(points[:, 0]) - 0.9)
    large_sphere = compute_norms(points) - 0.3
    small_sphere = compute_norms(points - 0.71) - 0.025
    return np.minimum.reduce([large_sphere, cylinder, small_sphere])


@pytest.mark.parametrize("gradient_norm", [0.01, 1, 100])
def test_narrow_band_extraction_equals_dense_extraction(gradient_norm):
    batch_sizes = []

    def evaluate_field(points):
        batch_sizes.append(len(points))
        return gradient_norm * compute_thin_feature_sdf(points)

    mesh = extract_zero_set(evaluate_field, BOUNDS, 100)
    assert sum(batch_sizes) < 0.05 * 100**3

    spacing = 2 / 99
    grid_points = np.indices([100] * 3).reshape(3, -1).T * spacing - 1
    values = evaluate_field(grid_points).reshape(100, 100, 100)
    expected = run_marching_cubes(values.astype(np.float32), BOUNDS[0], spacing)
    assert np.array_equal(mesh.faces, expected.faces)
    assert np.allclose(mesh.vertices, expected.vertices, atol=1e-5)
    assert is_closed(mesh)
    assert mesh.vertices[:, 0].min() < -0.88  # the end of the cylinder
    assert mesh.vertices[:, 1].max() > 0.7  # the small sphere


def test_extracted_sphere_has_the_expected_signed_volume():
    mesh = extract_zero_set(lambda points: np.tanh(40 * (compute_norms(points) - 0.5)), BOUNDS, 96)
    assert compute_trimesh_volume(mesh) == pytest.approx(4 / 3 * np.pi * 0.5**3, rel=0.005)
