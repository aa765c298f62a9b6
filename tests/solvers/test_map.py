"""Tests of the default solver's deformation map: storage, derivatives, determinism and settings."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.shapes import BEND_HANDLES, make_bar, make_capped_tube, make_icosphere, make_slab_handle

import iarap
from iarap.geometry.arrays import compute_norms
from iarap.geometry.mesh.core import Mesh

BEND_RADIUS = 0.205  # of the U-shaped tube's axis; the tube's radius is 0.2
LEG_LENGTH = 4
STRAIGHT_TUBE = make_capped_tube(161, length=2 * LEG_LENGTH + BEND_RADIUS * np.pi)
ARC_LENGTHS = STRAIGHT_TUBE.vertices[:, 0]


@pytest.fixture(scope="module")
def u_tube():
    """A U-shaped tube mesh whose two legs are 1/40 of the tube diameter apart."""
    _, y, z = STRAIGHT_TUBE.vertices.T
    angles = np.clip((ARC_LENGTHS - LEG_LENGTH) / BEND_RADIUS, 0, np.pi)
    first_leg = np.minimum(ARC_LENGTHS, LEG_LENGTH)
    second_leg = np.maximum(ARC_LENGTHS - LEG_LENGTH - BEND_RADIUS * np.pi, 0)
    x = first_leg - second_leg - LEG_LENGTH + (BEND_RADIUS - y) * np.sin(angles)
    return Mesh(np.c_[x, (y - BEND_RADIUS) * np.cos(angles), z], STRAIGHT_TUBE.faces)


@pytest.fixture(scope="module")
def u_tube_result(u_tube):
    """The `DeformationResult` of `u_tube` with its first leg rotated 40 degrees away from the second."""
    tip_handle = {
        "select": {"vertices": np.flatnonzero(ARC_LENGTHS < 0.4)},
        "rotate": {"axis": [0, 0, 1], "degrees": 40, "about": [0, 0, 0]},
    }
    return iarap.deform(u_tube, [make_slab_handle(-0.4, 1), tip_handle], "model.cells=2000")


def test_adjacent_parts_move_independently(u_tube, u_tube_result):
    assert compute_norms(u_tube_result.vertices - u_tube.vertices)[ARC_LENGTHS > 5].max() < 1e-3


def test_stored_map_reproduces_vertices_and_interpolates_faces(u_tube, u_tube_result, tmp_path):
    iarap.save(u_tube_result.map, tmp_path / "map.safetensors")
    stored_map = copy.deepcopy(iarap.load(tmp_path / "map.safetensors"))
    np.testing.assert_allclose(stored_map.apply_to(u_tube.vertices), u_tube_result.vertices, atol=1e-4)
    mapped_centroids = stored_map.apply_to(u_tube.vertices[u_tube.faces].mean(1))
    assert compute_norms(mapped_centroids - u_tube_result.vertices[u_tube.faces].mean(1)).max() < 0.005


def test_jacobians_match_finite_differences(u_tube, u_tube_result):
    points = u_tube.vertices[(ARC_LENGTHS < 3) & (u_tube.vertices[:, 1] < -0.1)][::7]
    step = 2e-3
    differences = [
        u_tube_result.map.apply_to(points + step * axis) - u_tube_result.map.apply_to(points - step * axis)
        for axis in np.eye(3)
    ]
    np.testing.assert_allclose(
        u_tube_result.map.jacobians(points), np.stack(differences, 2) / (2 * step), atol=5e-3
    )


def test_map_is_the_identity_far_from_the_shape(u_tube_result):
    points = make_icosphere(2, 50).vertices
    assert np.linalg.det(u_tube_result.map.jacobians(points)).min() > 0.99
    np.testing.assert_allclose(u_tube_result.map.apply_to(points), points, atol=1e-3)


def test_interior_point_follows_the_surface_differentiably(u_tube, u_tube_result):
    ring = slice(10 * 16, 11 * 16)
    center = torch.tensor(u_tube.vertices[ring].mean(0, keepdims=True), requires_grad=True)
    mapped = u_tube_result.map(center)
    assert compute_norms(mapped.detach().numpy() - u_tube_result.vertices[ring].mean(0)) < 0.01
    assert torch.autograd.grad(mapped[0, 0], center)[0].norm() == pytest.approx(1, abs=0.05)


def deform_bar(*overrides):
    return iarap.deform(make_bar(), BEND_HANDLES, "model.cells=800", "steps=6", *overrides)


@pytest.fixture(scope="module")
def bar_result():
    return deform_bar()


def test_solve_is_deterministic(bar_result):
    assert np.array_equal(deform_bar().vertices, bar_result.vertices)


def test_loss_decreases_at_every_step(bar_result):
    losses = [row["loss"] for row in bar_result.history]
    assert len(losses) == 6
    assert losses == sorted(losses, reverse=True)


def test_patch_settings_change_the_pose_within_tolerance(bar_result):
    vertices = deform_bar("data.radius=0.1", "data.density=12").vertices
    assert 0 < compute_norms(vertices - bar_result.vertices).max() < 0.02


def test_patch_error_grows_with_the_radius_on_a_curved_surface():
    overrides = ("model.cells=800", "steps=1")
    small = iarap.deform(make_icosphere(4), BEND_HANDLES, *overrides, "data.radius=0.03")
    large = iarap.deform(make_icosphere(4), BEND_HANDLES, *overrides, "data.radius=0.1")
    assert 2 * small.metrics["patch_error_mean"] > 1e-6
    assert large.metrics["patch_error_mean"] > 2 * small.metrics["patch_error_mean"]


def test_graph_model_rejects_training_settings():
    with pytest.raises(iarap.InputError, match=r"no setting 'data\.pool' for model=graph"):
        iarap.deform(make_bar(), BEND_HANDLES, "model=graph", "data.pool=600")


@pytest.mark.slow
def test_default_model_does_not_import_lightning(bar_task_paths):
    script = "import sys, iarap; iarap.deform(*sys.argv[1:]); assert 'lightning' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script, *bar_task_paths], check=False).returncode == 0
