"""Tests of the features for the supplement's studies: diagnostics, held-out landmarks and the CPU budget."""

from itertools import count

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

import iarap
from iarap.evaluation.morphs import plot_morphs
from iarap.geometry.mesh.core import Mesh
from iarap.morphing import module
from iarap.morphing.baselines.neural import InsdLoss, NiseLoss
from iarap.morphing.diagnostics import (
    DIAGNOSTICS_FILE,
    GRADIENT_NORM_BIN_EDGES,
    MorphDiagnostics,
    build_slice_grid,
    compute_morph_diagnostics,
)
from iarap.morphing.endpoints import MorphEndpoints
from iarap.morphing.losses import LevelSetLoss

SQUARE = np.array([[-1.0, -1], [1, -1], [1, 1], [-1, 1]])
RECTANGLE = SQUARE * [2, 0.5]
SMALL_BATCH = ("data.surface=24", "data.near=36", "data.far=16", "data.anywhere=64", "loss.tracers=128")
FAST_OVERRIDES = (*SMALL_BATCH, "model.width=16", "model.depth=2", "morph.resolution=32", "frames=3")


def assert_equal_parameters(first, second):
    for first_parameter, second_parameter in zip(first.parameters(), second.parameters(), strict=True):
        assert torch.equal(first_parameter, second_parameter)


def test_diagnostics_of_linear_field_match_closed_form(monkeypatch):
    """For f = 1.225 x - t / 2 and velocity V = (1, 0), |grad f| is 1.225 and the residual is 0.725."""
    result = iarap.morph(SQUARE, RECTANGLE, *FAST_OVERRIDES, model="insd", steps=1)
    endpoints = result.morph.endpoints
    gradient = torch.tensor([1.225, 0, -0.5])

    def evaluate_with_gradient(events, _endpoints):
        return events @ gradient, gradient.expand_as(events)

    def compute_surface_velocity(events):
        return torch.tensor([1.0, 0]).expand(len(events), 2)

    monkeypatch.setattr(result.morph.motion, "evaluate_with_gradient", evaluate_with_gradient)
    monkeypatch.setattr(result.morph.motion, "compute_surface_velocity", compute_surface_velocity)
    diagnostics = compute_morph_diagnostics(result, InsdLoss())
    points = build_slice_grid(endpoints)
    assert diagnostics.times.tolist() == [0, 0.5, 1]
    assert diagnostics.histogram[np.digitize(1.225, GRADIENT_NORM_BIN_EDGES) - 1] == 1
    assert np.allclose(diagnostics.values[1], 1.225 * points[..., 0].numpy() - 0.25, atol=1e-6)
    assert np.allclose(diagnostics.slopes, 1.225)
    assert np.allclose(diagnostics.residuals, 0.725)

    values = diagnostics.values[2]
    target_distances = endpoints.interpolate_distances(1, points.flatten(0, 1)).view(points.shape[:2]).numpy()
    expected_residuals = -0.5 - 0.5 * (target_distances - values) * np.exp(-(values**2)) * 1.225
    nise_diagnostics = compute_morph_diagnostics(result, NiseLoss())
    assert np.allclose(nise_diagnostics.residuals[2], expected_residuals, atol=1e-5)


def test_slice_grid_lies_in_plane_of_torus():
    torus = trimesh.creation.torus(0.6, 0.15, 16, 8)
    xz_torus = Mesh(np.array(torus.vertices)[:, [1, 2, 0]], np.array(torus.faces))
    points = build_slice_grid(MorphEndpoints([xz_torus, xz_torus], resolution=24, allow_rotation=False))
    is_axis_spanned = points.flatten(0, 1).any(0)
    assert is_axis_spanned.tolist() == [True, False, True]


def test_plot_morphs_compares_methods_and_seeds(tmp_path):
    for name, model, seed in [("a", "nise", 0), ("b", "nise", 1), ("c", "lipmlp", 0)]:
        iarap.morph(SQUARE, RECTANGLE, *FAST_OVERRIDES, model=model, seed=seed, steps=9, run=tmp_path / name)
    groups = iarap.evaluate(tmp_path).groups
    figures = {stem.rpartition("_")[0]: figure for stem, figure in plot_morphs(groups)}
    images_by_figure = {
        name: [image for axes in figure.axes for image in axes.images] for name, figure in figures.items()
    }
    assert {name: len(images) for name, images in images_by_figure.items()} == {
        "morph_frames": 6,
        "morph_gradient_histogram": 0,
        "morph_gradient_slices": 6,
        "morph_residual_slices": 3,  # LipMLP has no velocity
        "morph_seeds": 0,
    }
    diagnostics = MorphDiagnostics.from_npz(tmp_path / "a" / DIAGNOSTICS_FILE)
    assert np.array_equal(images_by_figure["morph_gradient_slices"][4].get_array(), diagnostics.slopes[1].T)
    assert [text.get_text() for text in figures["morph_seeds"].legends[0].texts] == ["seed 0", "seed 1"]
    for histogram in figures["morph_gradient_histogram"].axes[0].patches:
        assert histogram.get_data().values @ np.diff(GRADIENT_NORM_BIN_EDGES) == pytest.approx(1)

    (tmp_path / "c" / DIAGNOSTICS_FILE).write_bytes(b"corrupt")
    with pytest.raises(iarap.InputError, match="cannot be read"):
        list(plot_morphs(groups))


def test_evaluate_plots_only_frames_for_morph_without_network(tmp_path):
    overrides = ("model=eisenberger", "model.samples=50", "morph.resolution=24", "frames=2")
    iarap.morph(SQUARE, RECTANGLE, *overrides, steps=1, run=tmp_path / "run")
    iarap.evaluate(tmp_path / "run", tmp_path / "report")
    (image_path,) = tmp_path.glob("report/morph_*.png")
    assert image_path.name.startswith("morph_frames")
    assert np.ptp(np.array(Image.open(image_path))) > 0


def test_held_out_landmarks_are_scored_but_not_trained_on():
    landmarks = np.stack([SQUARE, SQUARE * [[1], [-1], [1], [1]]], 1)
    overrides = (*FAST_OVERRIDES, "model=insd", "steps=3")
    with_holdout = iarap.morph(SQUARE, SQUARE, *overrides, "study.landmarks=1", landmarks=landmarks)
    first_only = iarap.morph(SQUARE, SQUARE, *overrides, landmarks=landmarks[:1])
    assert_equal_parameters(with_holdout.morph, first_only.morph)
    assert first_only.metrics["landmark_error"] < 5
    # The second landmark does not move, and its target is the opposite corner.
    assert with_holdout.metrics["landmark_error"] == pytest.approx(100, abs=5)


def test_cpu_budget_matches_training_with_equivalent_step_count(monkeypatch):
    monkeypatch.setattr(module, "process_time", count().__next__)  # each step takes one second
    recorded_steps = []
    original_forward = LevelSetLoss.forward

    def record_forward_call(loss, motion, batch, step, total_steps):
        recorded_steps.append((step, total_steps))
        return original_forward(loss, motion, batch, step, total_steps)

    monkeypatch.setattr(LevelSetLoss, "forward", record_forward_call)
    overrides = (*FAST_OVERRIDES, "loss.sketch=0", "optimizer.warmup=0", "optimizer.decay=0.5")
    time_limited = iarap.morph(SQUARE, RECTANGLE, *overrides, "study.seconds=10", steps=1000)
    # The duration of a step is unknown during the first step.
    assert recorded_steps == [(0, 1000), *((step, 10) for step in range(1, 10))]
    step_limited = iarap.morph(SQUARE, RECTANGLE, *overrides, steps=10)
    assert_equal_parameters(time_limited.morph, step_limited.morph)
