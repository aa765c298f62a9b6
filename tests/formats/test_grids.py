"""Reading, deforming and writing fields that are stored as grids."""

import json

import numpy as np
import pytest
import torch
from support.shapes import (
    BEND_HANDLES,
    FAST_OVERRIDES,
    compute_capsule_sdf,
    compute_sphere_sdf,
    compute_trimesh_volume,
)

import iarap
from iarap.models.maps.deformation import Deformation

GRID_SHAPE = (41, 21, 17)
BOUNDS = np.array([[-1, -0.5, -0.4], [1, 0.5, 0.4]])
GRID_AXES = [np.linspace(lower, upper, size) for lower, upper, size in zip(*BOUNDS, GRID_SHAPE, strict=True)]
GRID_POINTS = np.stack(np.meshgrid(*GRID_AXES, indexing="ij"), -1)
CAPSULE_SDF = compute_capsule_sdf(torch.from_numpy(GRID_POINTS.reshape(-1, 3))).numpy().reshape(GRID_SHAPE)
CAPSULE_VOLUME = np.pi * 0.04 * (1.5 + 0.8 / 3)
CAPSULE_GRIDS = {
    "distances": CAPSULE_SDF,
    "positive inside, in cells": np.asfortranarray(-20 * CAPSULE_SDF).astype(">f4"),
    "probabilities": 1 / (1 + np.exp(40 * CAPSULE_SDF)),
    "batched voxels": (CAPSULE_SDF < 0)[None, None],
}


def build_translation(offset):
    return Deformation(iarap.InvertibleMap(layers=1), (0, 0, 0), 1.0, translation=offset)


@pytest.mark.parametrize("encoding", CAPSULE_GRIDS)
def test_all_grid_encodings_decode_to_same_solid(encoding, tmp_path):
    np.save(tmp_path / "grid.npy", CAPSULE_GRIDS[encoding])
    mesh = iarap.load(tmp_path / "grid.npy").extract(64)
    tolerance = 0.1 if "voxels" in encoding else 0.03
    assert compute_trimesh_volume(mesh) == pytest.approx(CAPSULE_VOLUME, rel=tolerance)
    assert compute_capsule_sdf(torch.from_numpy(mesh.vertices)).abs().max() < 0.03


def test_linear_function_and_gradient_are_exact_far_from_origin():
    field = iarap.GridField.of(GRID_POINTS @ [1, 2, -3] + 0.2, BOUNDS + 1e6)
    points = torch.rand(20, 3, dtype=torch.float64) * 0.6 - 0.3
    values, gradients = field.evaluate_with_gradient(points + 1e6)
    expected_gradient = torch.tensor([1, 2, -3.0]).double()
    assert torch.allclose(values, points @ expected_gradient + 0.2, atol=1e-5)
    assert torch.allclose(gradients, expected_gradient, atol=1e-3)


def test_surface_of_voxels_on_grid_boundary_is_closed():
    voxels = np.zeros((9, 9, 9), bool)
    voxels[:, 3:6, 3:6] = True
    mesh = iarap.GridField.of(voxels).extract(64)
    assert compute_trimesh_volume(mesh) == pytest.approx(81 / 4**3, rel=0.12)


@pytest.mark.parametrize(("encoding", "level"), [("distances", 0), ("probabilities", 0.5)])
def test_translated_grid_is_extended_and_preserves_spacing_and_encoding(encoding, level, tmp_path):
    values = CAPSULE_GRIDS[encoding]
    np.save(tmp_path / "in.npy", values)
    iarap.save(build_translation((0, 0.5, 0)), tmp_path / "map.safetensors")
    result = iarap.apply(tmp_path / "map.safetensors", tmp_path / "in.npy", tmp_path / "out.npy")
    assert "was extended" in result.notes[0]

    metadata = json.loads((tmp_path / "out.grid.json").read_text())
    assert np.allclose(metadata["bounds"][0][1:], BOUNDS[0, 1:])
    assert metadata["bounds"][1][1] > 0.7
    assert metadata["level"] == level

    posed_values = np.load(tmp_path / "out.npy")
    x_padding = (posed_values.shape[0] - GRID_SHAPE[0]) // 2
    y_offset = 10  # the translation in cells
    translated_values = posed_values[x_padding : x_padding + GRID_SHAPE[0], y_offset:]
    assert np.allclose(translated_values, values[:, : posed_values.shape[1] - y_offset], atol=1e-4)
    assert iarap.load(tmp_path / "out.npy").sample(np.array([[0, 0.7, 0]])) == pytest.approx(0, abs=1e-4)


def test_array_with_bounds_is_deformed_and_saved(tmp_path):
    result = iarap.deform((CAPSULE_GRIDS["probabilities"], BOUNDS), BEND_HANDLES, "data.pool=600", steps=60)
    assert result.metrics["handle_mean"] < 0.02
    assert result.metrics["field_volume"] < 0.5
    for filename in ("posed.safetensors", "posed.npy"):
        result.save(tmp_path / filename)
        assert np.abs(iarap.load(tmp_path / filename).sample(result.mapped_vertices)).mean() < 0.05


def test_neural_field_is_written_as_grid(tmp_path):
    iarap.save(iarap.NeuralField(width=8, depth=1, architecture="paper"), tmp_path / "field.safetensors")
    iarap.extract(tmp_path / "field.safetensors", tmp_path / "field.npy", resolution=9)
    expected = iarap.load(tmp_path / "field.safetensors").sample(np.array([[-1.0, 0, 1]]))[0]
    assert np.load(tmp_path / "field.npy")[0, 4, 8] == pytest.approx(expected, abs=1e-5)


def test_level_accepts_numeric_string():
    assert iarap.GridField.of(CAPSULE_SDF, level="0.01").level == 0.01


def test_resume_rejects_changed_level(tmp_path):
    np.save(tmp_path / "in.npy", CAPSULE_SDF)
    iarap.deform(tmp_path / "in.npy", BEND_HANDLES, *FAST_OVERRIDES, "steps=1", run=tmp_path / "run")
    (tmp_path / "in.grid.json").write_text('{"level": 0.01}')
    with pytest.raises(iarap.InputError, match="other inputs"):
        iarap.deform(tmp_path / "in.npy", BEND_HANDLES, run=tmp_path / "run", resume=True)


@pytest.mark.parametrize(
    ("values", "metadata", "message"),
    [
        (CAPSULE_SDF[0], None, "three axes"),
        (CAPSULE_SDF + 5, None, r"no surface at level 0.*in\.grid\.json"),
        (CAPSULE_SDF * np.nan, None, "not finite"),
        (np.array([{}]), None, "not a numeric array"),
        (CAPSULE_SDF, {"bounds": [1, 2]}, "minimum corner first"),
        (CAPSULE_SDF, {"level": "half"}, "no surface at level 'half'"),
        (CAPSULE_SDF, {"spacing": 1}, "invalid grid metadata.*spacing"),
    ],
)
def test_invalid_grid_error_states_cause(values, metadata, message, tmp_path):
    np.save(tmp_path / "in.npy", values)
    if metadata:
        (tmp_path / "in.grid.json").write_text(json.dumps(metadata))
    with pytest.raises(iarap.InputError, match=message):
        iarap.load(tmp_path / "in.npy")


def test_deformed_field_accepts_custom_module():
    class SphereSdf(torch.nn.Module):
        def forward(self, points):
            return compute_sphere_sdf(points)[:, None]

    field = iarap.DeformedField(SphereSdf(), build_translation((3, 0, 0)))
    assert field.sample(np.array([[3.5, 0, 0], [3, 0, 0]])) == pytest.approx([0, -0.5], abs=1e-5)
