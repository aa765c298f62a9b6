"""Tests of `iarap.geometry.transforms`: rotations and rigid motions."""

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from iarap.geometry.transforms.rigid import build_axis_rotation, fit_rigid_motion
from iarap.geometry.transforms.rotations import (
    apply_euler_rotation,
    build_tangent_frames,
    compute_arc_parameters,
    interpolate_arcs,
)


def test_tangent_frames_are_rotations_for_axis_aligned_and_random_normals():
    normals = torch.cat([torch.eye(3), -torch.eye(3), torch.nn.functional.normalize(torch.randn(9, 3))])
    frames = build_tangent_frames(normals, torch.rand(15))
    assert torch.allclose(frames @ frames.mT, torch.eye(3), atol=1e-6)
    assert torch.allclose(frames.det(), torch.ones(15))
    assert torch.equal(frames[:, 2], normals)


def test_rotate_euler_matches_scipy():
    angles, vectors = torch.randn(2, 3, 8, dtype=torch.float64)
    expected = Rotation.from_euler("xyz", angles.T.numpy()).apply(vectors.T.numpy())
    assert np.allclose(apply_euler_rotation(angles, vectors).T, expected)


def test_axis_rotation_is_right_handed_and_normalizes_its_axis():
    rotation = build_axis_rotation(np.array([0, 0, 2.0]), np.pi / 2)
    assert np.allclose(rotation @ [1, 0, 0], [0, 1, 0])


def test_rigid_fit_of_collinear_points_has_the_smallest_rotation():
    points = np.outer([0, 1, 2], [1.0, 2, 3])
    rotation, translation = fit_rigid_motion(points, points + 5)
    assert np.allclose(rotation, np.eye(3), atol=1e-5)
    assert np.allclose(translation, 5, atol=1e-4)


def test_arc_interpolation_preserves_distances_and_endpoints():
    source_array = np.random.default_rng(0).normal(size=(6, 3))
    target_array = Rotation.from_rotvec([0, 2.8, 0]).apply(source_array) + 1
    arcs = torch.tensor(compute_arc_parameters(source_array, target_array))
    sources = torch.tensor(source_array)
    targets = torch.tensor(target_array)
    assert torch.allclose(torch.pdist(interpolate_arcs(sources, targets, arcs, 0.5)), torch.pdist(sources))
    assert torch.allclose(interpolate_arcs(sources, targets, arcs, 1.0), targets)
    assert torch.allclose(interpolate_arcs(sources, targets, arcs, 0.0), sources)
