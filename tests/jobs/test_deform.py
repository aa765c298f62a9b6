"""Posing meshes through the API."""

import logging
import os
import random

import numpy as np
import pytest
import torch
import trimesh
import yaml
from scipy.spatial.transform import Rotation
from support.shapes import BEND_HANDLES, FAST_OVERRIDES, make_bar, make_icosphere, make_plane

import iarap
from iarap.geometry.arrays import compute_norms
from iarap.handles.constraints import bind_handles
from iarap.handles.parsing import load_handles
from iarap.shapes import demo

# A short training of the MLP, which still converges.
MLP_OVERRIDES = ("steps=200", "data.pool=2000")
DETACHED_COMPONENT_CENTER = np.array([0, 0.4, 0])


@pytest.fixture(scope="module")
def bent_bar():
    return iarap.deform(trimesh.Trimesh(*make_bar(), process=False), BEND_HANDLES)


def make_defective_bar():
    """Return the vertices and faces of a bar as an inverted triangle soup with a hole.

    The mesh also has a duplicate, a non-manifold and a degenerate triangle, a detached component, and an
    unreferenced vertex.
    """
    bar = make_bar()
    sphere = make_icosphere(1, 0.05)
    inverted_triangles = bar.vertices[bar.faces[5:, ::-1]]
    duplicate_triangle = bar.vertices[bar.faces[9]]
    detached_triangles = (sphere.vertices + DETACHED_COMPONENT_CENTER)[sphere.faces]
    non_manifold_triangle = [*bar.vertices[bar.faces[40, :2]], [0, 0.3, 0.3]]
    degenerate_triangle = np.zeros((3, 3))
    unreferenced_vertex = [50, 50, 50]
    triangles = np.vstack(
        [
            inverted_triangles,
            [duplicate_triangle],
            detached_triangles,
            [non_manifold_triangle, degenerate_triangle],
        ]
    )
    corners = triangles.reshape(-1, 3)
    return np.vstack([corners, unreferenced_vertex]), np.arange(len(corners)).reshape(-1, 3)


def get_global_state():
    """Return the process-wide state that an API call must preserve."""
    return {
        "lightning_log_level": logging.getLogger("lightning.pytorch").level,
        "log_handlers": list(logging.getLogger().handlers),
        "torch_rng": torch.get_rng_state().tolist(),
        "numpy_rng": np.random.get_state()[1].tolist(),
        "python_rng": random.getstate(),
        "thread_count": torch.get_num_threads(),
        "environment": dict(os.environ),
        "is_grad_enabled": torch.is_grad_enabled(),
    }


def test_bent_bar_satisfies_handles_and_preserves_volume(bent_bar):
    rest_vertices = make_bar().vertices
    tolerance = 0.001 * bent_bar.metrics["diagonal"]
    is_pinned = rest_vertices[:, 0] < -0.8
    assert compute_norms(bent_bar.vertices - rest_vertices)[is_pinned].max() < tolerance
    for constraint in bind_handles(load_handles(BEND_HANDLES).handles, bent_bar.shape):
        residuals = compute_norms(bent_bar.map.apply_to(constraint.sources) - constraint.targets)
        assert residuals.max() < tolerance
    assert bent_bar.warning is None
    assert bent_bar.mesh.volume == pytest.approx(0.18, rel=0.01)
    assert bent_bar.metrics["strain"] < 3
    assert bent_bar.history[-1]["angle_error"] == pytest.approx(bent_bar.metrics["angle"], rel=0.01)


def test_apply_poses_a_file_with_a_saved_map(bent_bar, bar_task_paths, tmp_path):
    shape_path, _ = bar_task_paths
    map_path = tmp_path / "map.safetensors"
    iarap.save(bent_bar.map, map_path)
    (output_path,) = iarap.apply(str(map_path), shape_path, tmp_path / "posed.ply").paths
    assert np.allclose(trimesh.load(output_path, process=False).vertices, bent_bar.vertices, atol=1e-6)
    with pytest.raises(iarap.InputError, match="not a Deformation"):
        iarap.apply(bent_bar.map, shape_path, output_path)


def test_default_map_is_differentiable_and_has_no_inverse(bent_bar):
    points = torch.tensor([[-0.9, 0, 0.15], [0.9, 0, 0.15]], requires_grad=True)
    bent_bar.map(points)[:, 1].sum().backward()
    assert np.allclose(points.grad[:, :2], [[0, 1], [0.5, 0.866]], atol=0.03)
    with pytest.raises(iarap.InputError, match="no inverse"):
        bent_bar.map.inverse(points)


@pytest.mark.parametrize("model", ["graph", "mlp", "invertible", "nfgp", "arap"])
@pytest.mark.parametrize("degrees", [0, 70, 180])
def test_common_rigid_motion_of_all_handles_is_reproduced(model, degrees):
    axis = [1, 2, 3]
    translation = [degrees, 0, 0]
    motion = {"rotate": {"axis": axis, "degrees": degrees, "about": [0, 0, 0]}, "translate": translation}
    handles = [{"select": handle["select"], **motion} for handle in BEND_HANDLES["handles"]]
    rotation = Rotation.from_rotvec(np.radians(degrees) * np.array(axis) / np.linalg.norm(axis))
    expected = rotation.apply(make_bar().vertices) + translation
    posed_vertices = iarap.deform(make_bar(), handles, model=model).vertices
    tolerance = 1e-4 if model == "arap" else 1e-5  # libigl fits rotations in float32.
    assert np.abs(posed_vertices - expected).max() < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [(), MLP_OVERRIDES], ids=["graph", "mlp"])
def test_pose_is_invariant_to_scale_and_translation(overrides):
    vertices, faces = make_bar()
    sources = np.array([[-1, 0, 0], [-0.9, 0.15, 0], [-0.9, 0, 0.15], [1, 0, 0.0]])
    targets = sources.copy()
    targets[-1] += [-0.1, 0.4, 0]

    def compute_pose(scale, offset):
        handles = [{"select": {"points": sources * scale + offset}, "targets": targets * scale + offset}]
        result = iarap.deform((vertices * scale + offset, faces), handles, *overrides)
        return (result.vertices - offset) / scale

    assert np.abs(compute_pose(scale=1000, offset=0) - compute_pose(scale=1, offset=1e6)).max() < 0.01


@pytest.mark.parametrize("shape", [make_defective_bar(), make_plane()], ids=["defective", "planar"])
@pytest.mark.parametrize("overrides", [(), MLP_OVERRIDES], ids=["graph", "mlp"])
def test_open_and_defective_meshes_are_deformed_without_repair(shape, overrides):
    result = iarap.deform(shape, BEND_HANDLES, *overrides)
    assert result.metrics["volume"] is None
    assert not result.metrics["unmet"]
    assert result.metrics["strain"] < 12
    # Coincident vertices stay coincident.
    _, first_indices, inverse_indices = np.unique(shape[0], axis=0, return_index=True, return_inverse=True)
    assert np.array_equal(result.vertices, result.vertices[first_indices[inverse_indices.ravel()]])


def test_resume_is_rejected_after_a_face_group_changes(tmp_path):
    shape_path = tmp_path / "square.obj"
    handles = [{"select": {"group": "part"}}]
    vertex_lines = "v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\n"
    shape_path.write_text(vertex_lines + "g part\nf 1 2 3\ng rest\nf 1 3 4\n")
    iarap.deform(shape_path, handles, run=tmp_path / "run")
    shape_path.write_text(vertex_lines + "g rest\nf 1 2 3\ng part\nf 1 3 4\n")
    with pytest.raises(iarap.InputError, match="other inputs"):
        iarap.deform(shape_path, handles, run=tmp_path / "run", resume=True)


@pytest.mark.parametrize("overrides", [(), FAST_OVERRIDES], ids=["graph", "mlp"])
def test_seed_determines_the_result(overrides):
    def compute_pose(seed):
        return iarap.deform(make_bar(), BEND_HANDLES, *overrides, seed=seed).vertices

    reference = compute_pose(seed=1)
    assert np.array_equal(reference, compute_pose(seed=1))
    assert not np.array_equal(reference, compute_pose(seed=2))


@pytest.mark.parametrize("overrides", [(), FAST_OVERRIDES], ids=["graph", "mlp"])
def test_deform_has_no_side_effects(overrides, tmp_path, monkeypatch, capfd, recwarn):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORLD_SIZE", "1")
    with torch.no_grad():
        state_before = get_global_state()
        iarap.deform(make_bar(), BEND_HANDLES, *overrides)
        assert get_global_state() == state_before
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())
    assert not recwarn.list


def test_diverged_job_writes_no_mesh(tmp_path):
    output_path = tmp_path / "posed.ply"
    with pytest.raises(iarap.DivergedError):
        iarap.deform(make_bar(), BEND_HANDLES, *FAST_OVERRIDES, "optimizer.lr=1e6", out=output_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("model", ["nfgp", "arap", "elastic", "sr_arap"])
@pytest.mark.slow
def test_baselines_satisfy_the_same_handles(model):
    overrides = ["steps=150"] if model == "nfgp" else []
    result = iarap.deform(make_bar(), BEND_HANDLES, *overrides, model=model)
    assert result.metrics["handle_mean"] < 0.01
    assert result.metrics["strain"] < 8


def test_sr_arap_without_smoothing_equals_libigl_arap():
    common_overrides = ("model.tolerance=0", "steps=30")
    sr_arap = iarap.deform(make_bar(), BEND_HANDLES, "model=sr_arap", "model.smoothing=0", *common_overrides)
    libigl_arap = iarap.deform(make_bar(), BEND_HANDLES, "model=arap", *common_overrides)
    assert np.abs(sr_arap.vertices - libigl_arap.vertices).max() < 1e-4


def test_arap_has_low_strain_on_marching_cubes_slivers():
    handles = yaml.safe_load(demo.HANDLES_YAML)
    result = iarap.deform(demo.build_figure_mesh(96), handles, model="arap", steps=100)
    assert result.metrics["strain"] < 3
    assert any("Delaunay" in note for note in result.notes)


def test_classical_solver_reports_its_mesh_repairs():
    vertices, faces = make_defective_bar()
    result = iarap.deform((vertices, faces), BEND_HANDLES, model="elastic")
    assert [note.split()[0] for note in result.notes[:3]] == ["Welded", "Dropped", "Left"]
    is_detached = compute_norms(vertices - DETACHED_COMPONENT_CENTER) < 0.06
    assert np.allclose(result.vertices[is_detached], vertices[is_detached], atol=1e-6)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ("data.raduis=0.1", "'data.raduis' for model=graph. Did you mean 'data.radius'"),
        ("+extra=1", "no setting 'extra'"),
        ("+model.layers=4", "no setting 'model.layers'"),
        ("model.name=nfgp", "derived from model"),
        ("steps=0", "steps is 0"),
        ("data.radius=nan", "data.radius is nan"),
        ("data.density=2", "data.density is 2"),
        ("data.density=1", "data.density is 1"),
        ("model=big", "model/big"),
        ("model=sdf", "does not deform"),
        ("~steps", "steps"),
        ("steps", "key=value"),
        ("model=arap data.radius=0.1", "no setting 'data.*' for model=arap"),
        ("model=arap callbacks=early_stopping", "no setting 'callbacks' for model=arap"),
        ("model=arap preset=best", "no preset=best for model=arap"),
        ("frames=3", "no setting 'frames'"),
        ("fit.steps=3", "fit.steps needs fit_first=true"),
        ("trainer.precison=64", "no setting 'trainer.precison'"),
        ("trainer.precision=17", "Lightning rejected"),
        ("model=invertible loss.rotations=predicted", "model.architecture=paper"),
        ("model._target_=nowhere.Map", "no class or function"),
        ("model._target_=torch.nn.Identity", "Subclass iarap.Map"),
        ("optimizer._target_=torch.optim.SGD optimizer.momentun=0.9", "Did you mean 'optimizer.momentum'"),
        ("shape=other.ply", "given as an argument"),
        ("trainer.accelerator=cuda trainer.gpu=63", "GPUs"),
    ],
)
def test_invalid_settings_are_rejected_by_name(overrides, expected_message):
    with pytest.raises(iarap.InputError, match=expected_message):
        iarap.deform(make_bar(), BEND_HANDLES, *overrides.split())
