"""Animating a pose, and writing its frames."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation
from support.shapes import BEND_HANDLES, FAST_OVERRIDES, compute_capsule_sdf, make_bar

import iarap
from iarap.formats.shape_io import read_shape, write_mesh
from iarap.geometry.arrays import compute_norms
from iarap.geometry.transforms.rotations import (
    build_rotation_matrices,
    interpolate_screw_motions,
    unwrap_rotation_vectors,
)
from iarap.metrics.distortion import compute_distortion

FAST_ANIMATION_OVERRIDES = (*FAST_OVERRIDES, "animation.steps=3")
TIP_HANDLE = {"select": {"box": [[0.8, -1, -1], [2, 1, 1]]}, "rotate": {"axis": [0, 0, 1], "degrees": 150}}


def compute_strain(mesh, posed_vertices):
    return compute_distortion(mesh, posed_vertices)["strain"]


@pytest.mark.parametrize("angle", [0.0, 1.0, np.pi, 5.0])
def test_screw_interpolation_scales_rotation_and_translation(angle):
    axis = np.array([2.0, -1, 2]) / 3
    points = np.random.default_rng(0).normal(size=(9, 3))

    def compute_displacements(fraction):
        rotated = Rotation.from_rotvec(fraction * angle * axis).apply(points - 1) + 1
        return torch.tensor(rotated + fraction * axis - points)

    rotation_vectors = torch.tensor(angle * axis).expand(9, 3)
    times = torch.full((9, 1), 0.3).double()
    interpolated = interpolate_screw_motions(compute_displacements(1), rotation_vectors, times)
    torch.testing.assert_close(interpolated, compute_displacements(0.3))
    expected_matrix = Rotation.from_rotvec(angle * axis).as_matrix()
    np.testing.assert_allclose(build_rotation_matrices(rotation_vectors)[0], expected_matrix, atol=1e-12)


def test_rotation_vectors_are_unwrapped_beyond_180_degrees():
    points = np.linspace([0, 0, 0], [1, 0, 0], 200)
    rotation_vectors = points[:, :1] * [0, 0, 5] + [0, 0, 0.1]
    matrices = Rotation.from_rotvec(rotation_vectors).as_matrix()
    np.testing.assert_allclose(unwrap_rotation_vectors(points, matrices), rotation_vectors, atol=1e-9)


def test_bending_animation_is_rigid_pinned_and_smooth():
    mesh = make_bar()
    handles = [BEND_HANDLES["handles"][0], TIP_HANDLE | {"translate": [-1.3, 1.2, 0]}]
    result = iarap.deform(mesh, handles, "steps=200", "data.pool=2000", "animation.steps=200", frames=21)
    frames = np.stack([frame.vertices for frame in result.animation])
    assert (frames[0] == mesh.vertices).all()
    assert (frames[-1] == result.vertices).all()

    strains = [compute_strain(mesh, vertices) for vertices in frames]
    linear_midpoint = frames[[0, -1]].mean(0)
    assert np.argmax(strains) == 20
    assert compute_strain(mesh, linear_midpoint) > 3 * strains[10]

    is_pinned = mesh.vertices[:, 0] < -0.8
    pinned_drift = compute_norms(frames - mesh.vertices)[:, is_pinned].max(1)
    assert pinned_drift.max() < pinned_drift[-1] + 0.002

    max_speed = compute_norms(np.diff(frames, axis=0)).max()
    max_acceleration = compute_norms(np.diff(frames, 2, axis=0)).max()
    assert max_acceleration < 0.2 * max_speed
    np.testing.assert_allclose(result.animation.vertices_at(1e-6), frames[0], atol=1e-4)
    np.testing.assert_allclose(result.animation.vertices_at(1 - 1e-6), frames[-1], atol=1e-4)

    mapped_vertices = result.animation.map_at(0.3).apply_to(frames[0])
    np.testing.assert_allclose(result.animation.vertices_at(0.3), mapped_vertices, atol=1e-5)


def test_global_180_degree_rotation_is_rigid_at_the_midpoint():
    mesh = make_bar()
    handles = [TIP_HANDLE | {"rotate": {"axis": [0, 0, 1], "degrees": 180}}]
    with torch.inference_mode():  # as in a caller's evaluation code
        midpoint = iarap.deform(mesh, handles, "animation.steps=150", frames=3).animation.vertices_at(0.5)
    assert compute_strain(mesh, midpoint) < 0.5
    assert np.ptp(midpoint[:, 1]) == pytest.approx(2, abs=0.03)


@pytest.mark.parametrize("suffix", [".obj", ".gltf"])
@pytest.mark.slow
def test_frames_use_the_output_format_and_replace_earlier_frames(
    bar_task_paths, tmp_path, cli_runner, suffix
):
    output_path = tmp_path / f"posed{suffix}"
    frame_directory = tmp_path / "posed.frames"
    arguments = ("deform", *bar_task_paths, "-o", output_path, *FAST_ANIMATION_OVERRIDES)
    cli_runner(*arguments, "--frames", 4)
    (frame_directory / "frame_notes.txt").write_text("user content")
    _, stdout, _ = cli_runner(*arguments, "seed=1", "--frames", 3)

    frame_paths = sorted(frame_directory.glob(f"*{suffix}"))
    frame_stems = [path.stem for path in frame_paths]
    assert frame_stems == ["frame_000", "frame_001", "frame_002"]
    expected_stems = {*frame_stems, "frame_notes", "preview", ".iarap-written"}
    assert {path.stem for path in frame_directory.iterdir()} == expected_stems
    assert (read_shape(frame_paths[-1]).vertices == read_shape(output_path).vertices).all()
    np.testing.assert_allclose(read_shape(frame_paths[0]).vertices, make_bar().vertices, atol=1e-6)
    gif_path = frame_directory / "preview.gif"
    with Image.open(gif_path) as gif:
        assert gif.n_frames == 4
    assert str(gif_path) in stdout


def test_field_animation_is_saved_as_meshes(tmp_path):
    result = iarap.deform(
        compute_capsule_sdf, BEND_HANDLES, *FAST_ANIMATION_OVERRIDES, resolution=32, frames=2
    )
    result.animation.save(tmp_path)
    rest_vertices = read_shape(tmp_path / "frame_000.ply").vertices
    posed_vertices = read_shape(tmp_path / "frame_001.ply").vertices
    assert compute_capsule_sdf(torch.tensor(rest_vertices)).abs().max() < 0.01
    assert compute_norms(posed_vertices - rest_vertices).max() > 0.01
    assert np.abs(result.field.sample(posed_vertices)).max() < 0.01


def test_unwritable_frames_are_rejected_before_training(bar_task_paths, tmp_path, cli_runner):
    shape_path, handles_path = bar_task_paths
    (tmp_path / "blocked.frames").write_text("user content")
    input_in_frame_directory = tmp_path / "posed.frames" / "frame_007.ply"
    write_mesh(*make_bar(), input_in_frame_directory)
    paths_before = sorted(tmp_path.rglob("*"))
    for input_path, output_name, frame_count, expected_message in (
        (shape_path, "blocked.ply", 3, "is a file"),
        (input_in_frame_directory, "posed.ply", 3, "overwrite an input"),
        (shape_path, "other.ply", 1, "frames is 1"),
    ):
        output_path = tmp_path / output_name
        status, _, stderr = cli_runner(
            "deform", input_path, handles_path, "-o", output_path, "--frames", frame_count
        )
        assert status == 2
        assert expected_message in stderr
    assert sorted(tmp_path.rglob("*")) == paths_before
