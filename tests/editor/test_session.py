"""An `EditorSession` displays the pose of `iarap deform`, for every type of shape and every model."""

import threading

import numpy as np
import pytest
import torch
from support.editor_sessions import (
    COARSE_OVERRIDES,
    POSE_TOLERANCE,
    compute_pose_distance,
    select_item_at,
    simulate_drag,
    wait_for_final_points,
)
from support.shapes import FAST_OVERRIDES, compute_capsule_sdf, make_bar
from support.splats import decode_splats, encode_splats, make_splats

import iarap
from iarap.editor import display_mesh
from iarap.editor.messages import format_defect, format_error
from iarap.editor.page_state import PageStateBuilder
from iarap.errors import DivergedError
from iarap.formats.shape_io import read_shape, write_mesh
from iarap.geometry.arrays import compute_norms
from iarap.geometry.mesh.core import sample_surface
from iarap.handles.hints import RIGID_STIFFNESS_FACTOR
from iarap.metrics.defects import describe_unmet_handle
from iarap.metrics.handle_errors import HandleResidual
from iarap.models.fields.mesh import MeshField
from iarap.shapes import demo

SH_DC_COEFFICIENT = 0.28209  # the spherical harmonic of degree 0
TIMEOUT_SECONDS = 300


def test_dragged_hand_rotates_with_arm_and_preview_approximates_pose(session_factory, figure_path, tmp_path):
    handles_path = tmp_path / "handles.yaml"
    handles_path.write_text(demo.HANDLES_YAML)
    session = session_factory(figure_path, handles_path, overrides=())
    session.apply_tool("part", np.array([-0.28, 0.77, 0.04]))
    preview_points = simulate_drag(session, [-0.3, 0.3, 0], update_count=30)
    posed_points = wait_for_final_points(session)
    assert compute_pose_distance(session, preview_points, posed_points) < 0.04

    rest_points = session.display_mesh.points
    elbow = posed_points[compute_norms(rest_points - [-0.235, 1.09, 0]).argmin()]
    hand = posed_points[compute_norms(rest_points - [-0.247, 0.77, 0.04]) < 0.05].mean(0)
    finger_direction = session.undo_stack.selected_item.entry.rotation @ [0, -1, 0]
    assert finger_direction @ (hand - elbow) > 0.9 * compute_norms(hand - elbow)
    # The elbow points down and backward.
    assert elbow[1] < 1.3
    assert elbow[2] < 0
    assert not session.pose_controller.report.warnings


def test_joints_and_stiffness_change_pose_and_are_saved(session_factory, bar_task_paths):
    session = session_factory(*bar_task_paths)
    initial_points = wait_for_final_points(session)
    session.apply_tool("joint", np.array([0.0, 0, 0.15]))
    simulate_drag(session, [-0.3, 0, 0])
    assert session.undo_stack.selected_item.entry.center[0] == pytest.approx(-0.3, abs=0.05)
    points_with_joint = wait_for_final_points(session)
    assert compute_pose_distance(session, initial_points, points_with_joint) > POSE_TOLERANCE

    session.apply_tool("rigid", np.array([0.4, 0, 0.15]))
    session.apply_tool("soft", np.array([-0.5, 0, 0.15]))
    session.save_handles()
    factors = [factor for _, factor in session.undo_stack.handle_set.hints.stiffness]
    assert factors == [RIGID_STIFFNESS_FACTOR, 0.2]
    final_points = wait_for_final_points(session)
    assert compute_pose_distance(session, points_with_joint, final_points) > POSE_TOLERANCE
    expected = iarap.deform(*bar_task_paths, *COARSE_OVERRIDES).vertices
    assert compute_pose_distance(session, final_points, expected) < POSE_TOLERANCE


@pytest.mark.parametrize("model", ["mlp", "invertible"])
def test_model_is_saved_and_network_pose_is_independent_of_edit_history(
    session_factory, bar_task_paths, model
):
    session = session_factory(*bar_task_paths, overrides=["model=graph", "steps=20"])
    session.set_model(model)
    simulate_drag(session, [0, 0.2, 0.1], [0.3, 0, 0], index=1)
    session.save_handles()
    posed_points = wait_for_final_points(session)
    result = iarap.deform(*bar_task_paths, "steps=20")
    assert result.map.invertible == (model == "invertible")
    assert compute_pose_distance(session, posed_points, result.vertices) < POSE_TOLERANCE
    assert session_factory(*bar_task_paths, overrides=()).undo_stack.handle_set.model == model


def test_gradient_clipping_changes_pose_as_in_deform(session_factory, bar_task_paths):
    unclipped_overrides = [*FAST_OVERRIDES, "model=mlp"]
    clipped_overrides = [*unclipped_overrides, "trainer.gradient_clip_val=1e-6"]
    poses = []
    for overrides in (unclipped_overrides, clipped_overrides):
        session = session_factory(*bar_task_paths, overrides=overrides)
        posed_points = wait_for_final_points(session)
        expected = iarap.deform(*bar_task_paths, *overrides).vertices
        assert compute_pose_distance(session, posed_points, expected) < 1e-6
        poses.append(posed_points)
    assert compute_pose_distance(session, *poses) > POSE_TOLERANCE


def test_edit_cancels_running_training_at_next_step(session_factory, bar_task_paths, monkeypatch):
    step_count = 20
    steps_before_edit = 5
    overrides = ["model=mlp", "data.pool=600", f"steps={step_count}"]
    session = session_factory(*bar_task_paths, overrides=overrides)
    raise_if_cancelled = session.worker.raise_if_cancelled
    training_paused = threading.Event()
    edit_applied = threading.Event()
    started_step_count = 0

    def check_cancellation_and_count_step():
        """Call `raise_if_cancelled` before a training step, and increment `started_step_count`.

        If that count equals `steps_before_edit`, first block until `edit_applied` is set.
        """
        nonlocal started_step_count
        if started_step_count == steps_before_edit:
            training_paused.set()
            edit_applied.wait(TIMEOUT_SECONDS)
        raise_if_cancelled()
        started_step_count += 1

    monkeypatch.setattr(session.worker, "raise_if_cancelled", check_cancellation_and_count_step)
    session.update_state()
    assert training_paused.wait(TIMEOUT_SECONDS)
    select_item_at(session, 1)
    session.undo_stack.drag_handle(np.array([0, 0.2, 0]), np.zeros(3))
    session.update_state()
    edit_applied.set()
    posed_points = wait_for_final_points(session)
    assert started_step_count == steps_before_edit + step_count
    assert session.message.is_success

    session.save_handles()
    expected = iarap.deform(*bar_task_paths, *overrides).vertices
    assert compute_pose_distance(session, posed_points, expected) < 1e-6


def test_shape_far_from_origin_is_displayed_and_exported_precisely(session_factory, tmp_path):
    vertices, faces = make_bar()
    shape_path = tmp_path / "far.ply"
    handles_path = tmp_path / "new.yaml"
    output_path = tmp_path / "posed.ply"
    write_mesh(1000 * vertices + 1e9, faces, shape_path)
    session = session_factory(shape_path, handles_path, output_path)
    session.apply_tool("box", np.array([-950, 0, 150]) + 1e9)
    session.apply_tool("sphere", np.array([950, 0, 150]) + 1e9)
    simulate_drag(session, [-50, 300, 0], [0, 0, 0.3])
    session.save_handles()
    session.export_shape()
    expected = iarap.deform(shape_path, handles_path, *COARSE_OVERRIDES).vertices
    assert compute_pose_distance(session, wait_for_final_points(session), expected) < 1e-5
    assert compute_pose_distance(session, read_shape(output_path).vertices, expected) < 1e-5
    assert sorted(tmp_path.iterdir()) == [shape_path, handles_path, output_path]


def test_click_on_decimated_display_mesh_projects_to_full_mesh(session_factory, figure_path, monkeypatch):
    monkeypatch.setattr(display_mesh, "MAX_DISPLAY_FACES", 3000)
    session = session_factory(figure_path)
    rest_points = session.display_mesh.points
    faces = session.display_mesh.faces
    assert len(faces) < 3000
    session.apply_tool("point", rest_points[faces[0]].mean(0))
    sources = session.undo_stack.selected_item.constraint.sources
    assert MeshField(session.shape.mesh).find_closest_points(sources)[0] < 1e-6
    translation = np.array([1, 2, 3])
    simulate_drag(session, translation)
    np.testing.assert_allclose(wait_for_final_points(session), rest_points + translation, atol=1e-5)


def test_point_added_to_posed_shape_keeps_its_position(session_factory, bar_task_paths):
    shape_path, _ = bar_task_paths
    session = session_factory(shape_path)
    rest_points = session.display_mesh.points
    session.apply_tool("box", np.array([-1.0, 0, 0.15]))
    session.apply_tool("point", np.array([1.0, 0, 0.15]))
    simulate_drag(session, [-0.2, 0.7, 0])
    points_before = wait_for_final_points(session)

    index = compute_norms(rest_points - [0.25, 0, 0.15]).argmin()
    session.add_point(rest_points[index])
    new_targets = session.undo_stack.selected_item.constraint.targets[1:]
    assert compute_pose_distance(session, new_targets, points_before[[index]]) < 1e-5
    points_after = wait_for_final_points(session)
    assert compute_pose_distance(session, points_after[[index]], points_before[[index]]) < POSE_TOLERANCE
    deformation_size = compute_pose_distance(session, points_before, rest_points)
    assert compute_pose_distance(session, points_before, points_after) < 0.1 * deformation_size


@pytest.mark.parametrize("kind", ["points", "splats"])
def test_cloud_is_posed_and_exported_with_fixed_background(session_factory, bar_task_paths, tmp_path, kind):
    _, handles_path = bar_task_paths
    cloud_path = tmp_path / "cloud.ply"
    output_path = tmp_path / "posed.ply"
    expected_path = tmp_path / "expected.ply"
    background_point = [30, 5, 5]
    points = np.vstack([sample_surface(make_bar(), 3000, np.random.default_rng(0))[0], [background_point]])
    point_count = len(points)
    splats = make_splats(1, count=point_count)
    splats |= {"xyz": points.astype(np.float32), "opacity": np.ones((point_count, 1), np.float32)}
    cloud_path.write_bytes(encode_splats(splats if kind == "splats" else {"xyz": splats["xyz"]}))

    session = session_factory(cloud_path, handles_path, output_path)
    preview_points = simulate_drag(session, [0, 0.2, 0.1], index=1)[-point_count:]
    session.save_handles()
    session.export_shape()
    posed_points = wait_for_final_points(session)[-point_count:]
    iarap.deform(cloud_path, handles_path, *COARSE_OVERRIDES, out=expected_path)
    assert output_path.read_bytes() == expected_path.read_bytes()
    assert compute_pose_distance(session, posed_points, read_shape(output_path).vertices) < POSE_TOLERANCE
    assert compute_pose_distance(session, posed_points, points) > POSE_TOLERANCE
    assert compute_pose_distance(session, posed_points, preview_points) < 0.05
    assert np.allclose(posed_points[-1], background_point)
    if kind == "splats":
        expected_colors = (255 * (0.5 + SH_DC_COEFFICIENT * splats["f_dc"])).clip(0, 255)
        colors = session.display_mesh.appearance.colors[-point_count:, :3]
        assert np.abs(colors - expected_colors).max() < 0.6
        assert not np.allclose(decode_splats(output_path, splats)["rot"], splats["rot"])


def test_grid_displays_level_sets_and_exports_field(session_factory, tmp_path):
    grid_path = tmp_path / "capsule.npy"
    output_path = tmp_path / "posed.npy"
    coordinates = torch.linspace(-1.2, 1.2, 33)
    grid_points = torch.cartesian_prod(coordinates, coordinates, coordinates)
    np.save(grid_path, compute_capsule_sdf(grid_points).reshape(33, 33, 33).numpy() / 1.2)
    session = session_factory(grid_path, None, output_path, ["resolution=32"])
    radius = session.display_mesh.points[:, 1].max()
    session.show_level_set(0.05)
    assert wait_for_final_points(session)[:, 1].max() == pytest.approx(radius + 0.05, abs=0.01)

    session.show_level_set(0.0)
    session.apply_tool("point", np.array([0.0, 0, radius]))
    simulate_drag(session, [0, 0.3, 0])
    session.export_shape()
    assert wait_for_final_points(session)[:, 1].max() == pytest.approx(radius + 0.3)
    assert session.message.is_success
    assert iarap.load(output_path).extract(32).vertices[:, 1].max() == pytest.approx(radius + 0.3, abs=0.02)

    session.set_model("mlp")
    session.export_shape()
    session.wait_until_idle()
    download = session.pending_downloads[0].download
    assert download.name == "capsule-posed.ply"
    assert "needs an invertible map. Choose another Map." in download.message.text


def test_unmet_handle_is_reported_in_page_state(session_factory, bar_task_paths):
    session = session_factory(*bar_task_paths, overrides=["steps=1", "data.pool=600"])
    session.wait_until_idle()
    assert "is off by" in PageStateBuilder(session).build_state()["warnings"][0]


def test_divergence_displays_rest_pose_with_warning(session_factory, bar_task_paths):
    session = session_factory(*bar_task_paths, overrides=[*FAST_OVERRIDES, "optimizer.lr=1e12"])
    assert compute_pose_distance(session, wait_for_final_points(session), session.display_mesh.points) < 1e-6
    assert session.pose_controller.report.warnings == [format_error(DivergedError())]


def test_page_error_messages_contain_no_setting_names():
    messages = [format_error(DivergedError())]
    for required_subdivisions in (0, 2):
        residual = HandleResidual("a", np.ones(1), 1.0, 0.1, required_subdivisions)
        for is_invertible in (False, True):
            messages.append(format_defect(describe_unmet_handle(residual, is_invertible, 0)))
    for message in messages:
        for fragment in ("=", "steps", "optimizer"):
            assert fragment not in message


@pytest.mark.parametrize(
    "arguments, expected_message",
    [
        (["-o", "SHAPE"], "overwrite an input"),
        (["-o", "posed.safetensors"], "not a field"),
        (["model=arap"], "cannot use model=arap"),
        (["subdivide=1"], "does not support the setting subdivide"),
        (["--port", "70000"], "port 70000"),
    ],
)
def test_edit_command_rejects_invalid_arguments(bar_task_paths, cli_runner, arguments, expected_message):
    shape_path, _ = bar_task_paths
    arguments = [shape_path if argument == "SHAPE" else argument for argument in arguments]
    exit_status, _, stderr = cli_runner("edit", shape_path, "--port", "0", *arguments)
    assert exit_status == 2
    assert expected_message in stderr
