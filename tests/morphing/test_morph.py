"""End-to-end tests of morphs: small 2D ones for the method, and short 3D ones for the output files."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image, ImageDraw
from support.operators import SYNCHRONIZING_OPS, OperatorRecorder
from support.shapes import compute_trimesh_volume, make_bar, make_icosphere

import iarap
from iarap.config.compose import build_config
from iarap.formats.shape_io import read_shape, write_mesh
from iarap.geometry.mesh.core import Mesh
from iarap.geometry.mesh.mass_properties import compute_mass_properties, compute_signed_volume, split_loops
from iarap.morphing.detail import compute_thin_part_weights
from iarap.morphing.equations import append_time_coordinate, integrate_trajectory
from iarap.morphing.inputs import load_boundary_mesh
from iarap.morphing.losses import LevelSetLoss
from iarap.morphing.metrics import compute_mean_surface_distance
from iarap.runtime.torch_threads import set_torch_threads

SQUARE = np.array([[-1.0, -1], [1, -1], [1, 1], [-1, 1]])
RECTANGLE = SQUARE * [2, 0.5]
BAR_VOLUME = 0.18  # of make_bar()
ROTATING_BAR_VOLUMES = np.linspace(0.8, 3.2, 5)  # the target areas of the frames of `rotating_bar`
LEARNED_MODELS = ["morph", "no_level_set", "explicit_flow", "nise", "insd", "lipmlp"]
EXPERIMENT_PATHS = sorted(Path(__file__).parents[2].glob("conf/experiment/morph_*"))

SMALL_BATCH = ("data.surface=24", "data.near=36", "data.far=16", "data.anywhere=64", "loss.tracers=128")
SMALL_FIELD_NETWORK = ("model.width=32", "model.depth=3")
SMALL_FLOW_NETWORK = ("model.flow_width=24", "model.flow_depth=2")
PLANAR_OVERRIDES = (*SMALL_BATCH, *SMALL_FIELD_NETWORK, "morph.resolution=96", "frames=5")
FLOW_OVERRIDES = (*SMALL_FLOW_NETWORK, "data.interior=96", "loss.sketch=0.4")
SHORT_RUN_OVERRIDES = (*SMALL_BATCH, "steps=12", "morph.resolution=32")


@pytest.fixture(scope="module")
def rotating_bar():
    """The morph of a thin horizontal bar to a vertical copy that is scaled by 2 and translated."""
    source = SQUARE * [1, 0.2]
    target = SQUARE * [0.4, 2] + [10, 0]
    return iarap.morph(source, target, *PLANAR_OVERRIDES, *FLOW_OVERRIDES, steps=400)


def test_bar_rotates_as_one_component_with_target_volume(rotating_bar):
    volumes = [compute_signed_volume(mesh) for mesh in rotating_bar.meshes]
    assert volumes == pytest.approx(ROTATING_BAR_VOLUMES, rel=1e-3)
    assert rotating_bar.metrics["raw_volume_drift"] < 2
    assert rotating_bar.metrics["end_error"] == 0
    assert all(len(split_loops(mesh)) == 1 for mesh in rotating_bar.meshes)
    _, centroid, covariance = compute_mass_properties(rotating_bar.meshes[2])
    assert centroid == pytest.approx([5, 0], abs=0.15)
    # The middle frame is diagonal. A linear blend of the fields would give an axis-aligned cross.
    assert abs(covariance[0, 1]) > 0.6 * covariance[0, 0]


def test_raw_volume_drift_matches_frames_without_offset(rotating_bar, tmp_path):
    iarap.save(rotating_bar.morph, tmp_path / "morph.safetensors")
    loaded = iarap.load(tmp_path / "morph.safetensors")
    assert np.array_equal(loaded.extract(0.25).vertices, rotating_bar.meshes[1].vertices)
    loaded.settings["correct"] = False
    raw_volumes = [compute_signed_volume(loaded.extract(time)) for time in rotating_bar.metrics["times"]]
    expected_drift = 100 * np.abs(raw_volumes / ROTATING_BAR_VOLUMES - 1).max()
    assert rotating_bar.metrics["raw_volume_drift"] == pytest.approx(expected_drift)


@pytest.mark.parametrize(("time", "end"), [(1e-4, 0), (1 - 1e-4, 1)])
def test_detailed_field_converges_to_endpoint(rotating_bar, time, end):
    morph = rotating_bar.morph
    assert compute_mean_surface_distance(morph.extract(time, 256), morph.get_solid(end)) < 0.03


def test_morph_is_evaluated_in_input_coordinates_at_any_time(rotating_bar):
    morph = rotating_bar.morph
    surface_points = torch.from_numpy(morph.extract(0.37).vertices)
    values, gradients = morph.at(0.37).evaluate_with_gradient(surface_points)
    assert values.abs().mean() < 2e-3
    assert gradients.norm(dim=1).median() == pytest.approx(1, abs=0.15)
    final_values = morph(torch.tensor([[10.5, 0], [10.3, 0]]), 1)
    assert final_values.tolist() == pytest.approx([0.1, -0.1], abs=2e-3)
    with pytest.raises(iarap.InputError, match="from 0 to 1"):
        morph.extract(1.5)


def test_thin_part_is_advected_intact_and_then_retracted():
    fin = np.array([[1, -0.015], [1.4, -0.015], [1.4, 0.015], [1, 0.015]])
    source = np.vstack([SQUARE[:2], fin, SQUARE[2:]])
    overrides = (*SMALL_BATCH, *SMALL_FIELD_NETWORK, *FLOW_OVERRIDES, "morph.resolution=256", "frames=2")
    morph = iarap.morph(source, SQUARE * [1.25, 0.8], *overrides, steps=200).morph

    early_mesh = morph.extract(0.25)
    tip_vertices = early_mesh.vertices[early_mesh.vertices[:, 0] > 1.35]
    assert np.ptp(tip_vertices[:, 1]) == pytest.approx(0.03, abs=0.01)
    assert tip_vertices[:, 0].max() > 1.42
    assert len(split_loops(early_mesh)) == 1

    late_mesh = morph.extract(0.75)
    assert late_mesh.vertices[:, 0].max() < 1.25
    assert len(split_loops(late_mesh)) == 1


def test_thin_part_weights_select_only_small_thin_components():
    spacing = 0.005
    coordinates = np.arange(-100, 101) * spacing
    x, y = np.meshgrid(coordinates, coordinates, indexing="ij")
    square_sdf = np.maximum(abs(x), abs(y)) - 0.2
    strip_sdf = np.maximum(abs(x) - 0.4, abs(y) - 0.008)
    weights = compute_thin_part_weights(np.minimum(square_sdf, strip_sdf), spacing)
    assert weights[(strip_sdf < 0) & (square_sdf > 0.02)] == pytest.approx(1)
    assert abs(weights[abs(y) > 0.04]).max() < 1e-6
    assert compute_thin_part_weights(square_sdf, spacing) is None
    assert compute_thin_part_weights(strip_sdf, spacing) is None


def test_parallel_frame_extraction_matches_sequential(rotating_bar):
    with set_torch_threads(2):
        frames = rotating_bar.morph.extract_frames(rotating_bar.metrics["times"])
    for frame, expected_mesh in zip(frames, rotating_bar.meshes, strict=True):
        assert np.array_equal(frame.mesh.vertices, expected_mesh.vertices)


def test_trained_weights_do_not_depend_on_thread_count():
    def train_weights(thread_count):
        with set_torch_threads(thread_count):
            result = iarap.morph(SQUARE, SQUARE * [1, 0.5], *PLANAR_OVERRIDES, *FLOW_OVERRIDES, steps=24)
        return result.morph.state_dict()

    torch.testing.assert_close(train_weights(2), train_weights(1), rtol=0, atol=0)


def test_morph_between_equal_shapes_is_static():
    shape = SQUARE * [1, 0.5]
    result = iarap.morph(shape, shape, *PLANAR_OVERRIDES, *FLOW_OVERRIDES, steps=140)
    assert max(compute_mean_surface_distance(mesh, result.meshes[0]) for mesh in result.meshes) < 0.2


@pytest.mark.parametrize(
    "overrides", [FLOW_OVERRIDES, ("model=insd", *SMALL_FLOW_NETWORK)], ids=["morph", "insd"]
)
def test_landmarks_move_along_surface_to_adjacent_corner(overrides):
    landmarks = np.stack([SQUARE, np.roll(SQUARE, -1, 0)], 1)
    result = iarap.morph(SQUARE, SQUARE, *PLANAR_OVERRIDES, *overrides, landmarks=landmarks, steps=160)
    assert result.metrics["landmark_error"] < 2  # it would be 71 without any motion

    morph = result.morph
    start_points = torch.from_numpy(morph.placement.interpolate_transform(0).normalize_points(SQUARE)).float()
    trajectory = integrate_trajectory(
        morph.motion.compute_surface_velocity, append_time_coordinate(start_points, 0), 0.5, 8
    )
    middle_points = trajectory[-1, :, :2]
    assert (middle_points - start_points).norm(dim=1).min() > 0.4
    assert morph.build_snapshot(0.5)(middle_points).abs().max() < 0.05


@pytest.mark.parametrize("model", LEARNED_MODELS)
def test_training_reduces_endpoint_loss_without_device_synchronization(model):
    config = build_config([f"model={model}", *PLANAR_OVERRIDES])
    data = iarap.SpacetimeDataModule(SQUARE, RECTANGLE, [[1, 0, 2, 0]], resolution=96, **vars(config.data))
    motion = config.model(2)
    loss = config.loss()
    batches = data.sampler.iterate_batches(torch.device("cpu"))
    optimizer = config.optimizer.build_optimizer(motion.parameters())

    def run_training_step(step):
        terms = loss(motion, next(batches), step, 40)
        optimizer.zero_grad()
        terms["loss"].backward()
        assert all(parameter.grad is not None for parameter in motion.parameters())  # DDP requires this
        optimizer.step()
        return terms["ends"].detach()

    initial_loss = run_training_step(0)
    with OperatorRecorder() as recorder:
        run_training_step(1)  # within pretraining
        run_training_step(20)  # after it, with the flux term
    assert "addmm" in recorder.operator_names
    assert not recorder.operator_names & set(SYNCHRONIZING_OPS)
    later_losses = [run_training_step(step) for step in range(21, 48)]
    assert later_losses[-1] < initial_loss / 2


@pytest.mark.parametrize("model", LEARNED_MODELS)
def test_paper_preset_trains_and_round_trips(model, tmp_path):
    overrides = ("data.surface=32", "data.far=32", "data.anywhere=64", "morph.resolution=24", "frames=2")
    result = iarap.morph(SQUARE, RECTANGLE, *overrides, model=model, preset="paper", steps=3)
    iarap.save(result.morph, tmp_path / "morph.safetensors")
    loaded = iarap.load(tmp_path / "morph.safetensors")
    points = torch.rand(9, 2)
    assert loaded.motion.network.matrices[1].shape == (128, 129)
    assert torch.equal(loaded(points, 0.5), result.morph(points, 0.5))


@pytest.mark.parametrize(
    ("model", "expected_weights"),
    [
        ("no_level_set", {"eikonal": 1, "normals": 5}),
        ("nise", {"level_set": 10, "normals": 5}),
        ("insd", {"level_set": 1e4, "smoothness": 10, "divergence": 10, "normals": 5}),
    ],
)
def test_paper_preset_overrides_tuned_settings(model, expected_weights):
    config = build_config([f"model={model}", "preset=paper"])
    assert config.optimizer.lr == 5e-5
    assert config.loss.arguments.items() >= expected_weights.items()


def test_optimal_transport_interpolates_square_to_rectangle_linearly():
    overrides = ("model=transport", "model.samples=600", "morph.resolution=96", "frames=3")
    middle_mesh = iarap.morph(SQUARE, RECTANGLE, *overrides).meshes[1]
    expected_mesh = load_boundary_mesh(SQUARE * [1.5, 0.75], [])
    assert compute_mean_surface_distance(middle_mesh, expected_mesh) < 1.5


def write_silhouette(path, draw_shape):
    image = Image.new("L", (64, 48), "white")
    draw_shape(ImageDraw.Draw(image), [8, 8, 55, 39], "black")
    image.save(path)
    return path


def test_interrupted_silhouette_morph_resumes_to_same_weights(tmp_path, monkeypatch, cli_runner):
    source = write_silhouette(tmp_path / "rectangle.png", ImageDraw.ImageDraw.rectangle)
    target = write_silhouette(tmp_path / "ellipse.png", ImageDraw.ImageDraw.ellipse)
    run_directory = tmp_path / "morph"
    overrides = (*SHORT_RUN_OVERRIDES, "frames=3", "trainer.checkpoint_seconds=0", "trainer.log_every=3")
    expected_morph = iarap.morph(source, target, *overrides).morph
    original_forward = LevelSetLoss.forward

    def raise_error_at_step_8(loss, motion, batch, step, total_steps):
        if step == 8:
            raise RuntimeError("interrupted")
        return original_forward(loss, motion, batch, step, total_steps)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="interrupted"):
        patch.setattr(LevelSetLoss, "forward", raise_error_at_step_8)
        iarap.morph(source, target, *overrides, run=run_directory)
    assert (run_directory / "checkpoint.ckpt").exists()

    status, _, _ = cli_runner("morph", source, target, "-o", run_directory, "--resume")
    assert status == 0
    resumed_morph = iarap.load(run_directory)
    for resumed, expected in zip(resumed_morph.parameters(), expected_morph.parameters(), strict=True):
        assert torch.equal(resumed, expected)
    assert 'viewBox="8.0 -40.0 48.0 32.0"' in (run_directory / "frame_000.svg").read_text()
    assert len(list(run_directory.glob("frame_*.svg"))) == 3
    assert Image.open(run_directory / "field.png").height > 600


def test_morph_command_writes_run_for_extract_command(tmp_path, cli_runner):
    source = tmp_path / "My Scan (2), é.obj"
    target = tmp_path / "sphere.ply"
    run_directory = tmp_path / "morph"
    sphere = make_icosphere()
    sphere_volume = compute_trimesh_volume(sphere)
    write_mesh(*make_bar(), source)
    write_mesh(sphere.vertices + 3, sphere.faces, target)

    morph_arguments = ("morph", source, target, "-o", run_directory)
    status, _, _ = cli_runner(*morph_arguments, *SHORT_RUN_OVERRIDES, "--frames", 4, "--align")
    assert status == 0
    frames = [read_shape(path) for path in sorted(run_directory.glob("frame_00?.ply"))]
    volumes = [compute_trimesh_volume(frame) for frame in frames]
    assert volumes == pytest.approx(np.linspace(BAR_VOLUME, sphere_volume, 4), rel=1e-3)
    assert compute_mean_surface_distance(Mesh(frames[0].vertices, frames[0].faces), make_bar()) < 1e-4
    assert json.loads((run_directory / "metrics.json").read_text())["raw_volume_drift"] > 0
    assert Image.open(run_directory / "preview.gif").n_frames == 6
    assert Image.open(run_directory / "volume.png").width > 0

    middle_path = tmp_path / "middle.obj"
    status, _, _ = cli_runner("extract", run_directory, "--time", 0.5, "--resolution", 32, "-o", middle_path)
    assert status == 0
    middle_volume = compute_trimesh_volume(read_shape(middle_path))
    assert middle_volume == pytest.approx((BAR_VOLUME + sphere_volume) / 2, rel=1e-3)

    status, _, stderr = cli_runner("extract", run_directory, "-o", tmp_path / "no_time.ply")
    assert status == 2
    assert "--time" in stderr
    status, _, stderr = cli_runner(*morph_arguments)
    assert status == 2
    assert "never overwrites" in stderr


@pytest.mark.parametrize("path", EXPERIMENT_PATHS, ids=lambda path: path.stem)
def test_experiment_sweep_expands_to_valid_and_distinct_configs(path):
    swept_settings = yaml.safe_load(path.read_text())["hydra"]["sweeper"]["params"]
    key, values = list(swept_settings.items())[-1]
    configs = [build_config([f"experiment={path.stem}", f"{key}={value}"]) for value in values.split(",")]
    assert {config.job for config in configs} == {"morph"}
    assert not any(config.errors for config in configs)
    assert len({repr(config) for config in configs}) == len(configs)
