"""The `iarap` command: its outputs, exit statuses and signal handling."""

import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import trimesh
from PIL import Image
from support.shapes import FAST_OVERRIDES, make_bar

from iarap.formats.shape_io import read_shape

IARAP_COMMAND = (sys.executable, "-m", "iarap")
# A training that is long enough to satisfy the handles.
CONVERGING_OVERRIDES = ("steps=150", "data.pool=1000")
BAR_AREA = 2.58
BAR_VOLUME = 0.18
POLL_INTERVAL_SECONDS = 0.01


def test_apply_reproduces_deform_from_a_moved_run(cli_runner, bar_task_paths, tmp_path):
    posed_path = tmp_path / "posed.ply"
    status, stdout, _ = cli_runner(
        "deform", *bar_task_paths, "-o", posed_path, *CONVERGING_OVERRIDES, "model=invertible"
    )
    assert status == 0
    assert "Volume error" in stdout
    assert "Mean handle error" in stdout
    assert "picture.png" in stdout

    run_path = shutil.move(tmp_path / "posed.run", tmp_path / "moved")
    expected_names = {
        "config.yaml",
        "map.safetensors",
        "metrics.json",
        "history.csv",
        "checkpoint.ckpt",
        "picture.png",
    }
    assert expected_names < {path.name for path in run_path.iterdir()}
    assert np.asarray(Image.open(run_path / "picture.png")).std() > 10
    posed_mesh = trimesh.load(posed_path, process=False)
    metrics = json.loads((run_path / "metrics.json").read_text())
    assert metrics["area"] == pytest.approx(100 * abs(posed_mesh.area / BAR_AREA - 1), abs=1e-3)

    np.savetxt(tmp_path / "rest.xyz", make_bar().vertices)
    status, _, _ = cli_runner("apply", run_path, tmp_path / "rest.xyz", "-o", tmp_path / "posed.xyz")
    assert status == 0
    assert np.allclose(np.loadtxt(tmp_path / "posed.xyz"), posed_mesh.vertices, atol=1e-5)
    status, _, _ = cli_runner("apply", run_path, posed_path, "-o", tmp_path / "restored.obj", "--inverse")
    assert status == 0
    assert np.allclose(read_shape(tmp_path / "restored.obj").vertices, make_bar().vertices, atol=1e-5)


@pytest.mark.slow
def test_field_is_fitted_deformed_and_extracted(cli_runner, bar_task_paths, tmp_path):
    shape_path, handles_path = bar_task_paths
    field_path = tmp_path / "bar.safetensors"
    fit_overrides = ("steps=150", "model.width=32", "model.octaves=4", "data.pool=20000")
    _, stdout, _ = cli_runner("fit", shape_path, "-o", field_path, *fit_overrides)
    assert "surface error" in stdout

    deform_arguments = ("deform", field_path, handles_path)
    status, stdout, _ = cli_runner(
        *deform_arguments, "-o", tmp_path / "bent.safetensors", *CONVERGING_OVERRIDES
    )
    assert status == 0
    assert "no longer an exact distance" in stdout

    status, _, _ = cli_runner(
        "extract", tmp_path / "bent.run", "-o", tmp_path / "bent.stl", "--resolution", 96
    )
    assert status == 0
    bent_mesh = trimesh.load(tmp_path / "bent.stl")
    assert bent_mesh.volume == pytest.approx(BAR_VOLUME, rel=0.03)
    assert bent_mesh.bounds[1, 1] > 0.55

    status, _, stderr = cli_runner(*deform_arguments, "-o", tmp_path / "rejected.safetensors", "model=mlp")
    assert status == 2
    assert "model=invertible" in stderr


def test_unmet_handles_exit_with_status_3_and_suggest_mlp(cli_runner, bar_task_paths, tmp_path):
    status, _, stderr = cli_runner(
        "deform", *bar_task_paths, "-o", tmp_path / "posed.ply", "steps=2", "model=invertible"
    )
    assert status == 3
    assert "model=mlp" in stderr
    assert (tmp_path / "posed.ply").exists()


def test_invalid_input_prints_one_error_and_writes_no_files(
    cli_runner, bar_task_paths, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shape_path, handles_path = bar_task_paths
    (tmp_path / "nan.obj").write_text("v 0 0 0\nv 1 0 0\nv 0 nan 0\nf 1 2 3\n")
    (tmp_path / "line.obj").write_text("v -1 0 0\nv 1 0 0\nv 0 0 0\nf 1 2 3\n")
    output_path = tmp_path / "posed.ply"
    paths_before = sorted(tmp_path.iterdir())
    for arguments, expected_message in [
        ((tmp_path / "missing.ply", handles_path, "-o", output_path), "missing.ply"),
        ((tmp_path / "nan.obj", handles_path, "-o", output_path), "nan.obj"),
        ((tmp_path / "line.obj", handles_path, "-o", output_path), "no area"),
        ((*bar_task_paths, "-o", shape_path), "overwrite an input"),
        ((*bar_task_paths, "-o", handles_path / "posed.ply"), "cannot be written"),
        ((*bar_task_paths, "-o", tmp_path / "new/posed.fbx"), ".fbx"),
        ((*bar_task_paths, "-o", "."), "is a directory"),
        ((*bar_task_paths, "-o", output_path, "--run", tmp_path), "in use"),
        ((*bar_task_paths, "-o", output_path, "stesp=5"), "stesp"),
    ]:
        status, _, stderr = cli_runner("deform", *arguments)
        assert status == 2
        assert expected_message in stderr
        assert stderr.count("\n") == 1
    assert sorted(tmp_path.iterdir()) == paths_before


def test_existing_run_directory_is_not_overwritten(cli_runner, bar_task_paths, tmp_path):
    arguments = ("deform", *bar_task_paths, "-o", tmp_path / "posed.ply", *FAST_OVERRIDES)
    map_path = tmp_path / "posed.run/map.safetensors"
    cli_runner(*arguments)
    original_map = map_path.read_bytes()
    cli_runner(*arguments, "seed=1")
    assert (tmp_path / "posed.run-2/metrics.json").exists()
    status, _, stderr = cli_runner(*arguments, "seed=1", "--run", tmp_path / "posed.run", "--resume")
    assert status == 2
    assert "other seed" in stderr
    assert map_path.read_bytes() == original_map


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize(
    ("signal_name", "expected_status"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGKILL", -9)]
)
@pytest.mark.slow
def test_interrupted_run_resumes_to_the_same_result(
    cli_runner, bar_task_paths, tmp_path, signal_name, expected_status
):
    overrides = ("steps=260", "data.pool=1000", "trainer.checkpoint_seconds=0.3")
    resumed_path = tmp_path / "resumed.ply"
    reference_path = tmp_path / "reference.ply"
    process = subprocess.Popen(
        [*IARAP_COMMAND, "deform", *bar_task_paths, "-o", resumed_path, *overrides],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    while process.poll() is None and not (tmp_path / "resumed.run/checkpoint.ckpt").exists():
        time.sleep(POLL_INTERVAL_SECONDS)
    process.send_signal(getattr(signal, signal_name))
    _, stderr = process.communicate()
    assert b"Traceback" not in stderr
    assert process.returncode == expected_status
    assert not resumed_path.exists()

    status, _, _ = cli_runner("deform", *bar_task_paths, "-o", resumed_path, "--resume")
    assert status == 0
    status, _, _ = cli_runner("deform", *bar_task_paths, "-o", reference_path, *overrides)
    assert status == 0
    assert resumed_path.read_bytes() == reference_path.read_bytes()
    resumed_history = (tmp_path / "resumed.run/history.csv").read_bytes()
    assert resumed_history == (tmp_path / "reference.run/history.csv").read_bytes()


def test_demo_preserves_an_edited_handle_file(cli_runner, tmp_path):
    cli_runner("demo", "-o", tmp_path, *FAST_OVERRIDES)
    assert trimesh.load(tmp_path / "posed.ply").is_watertight
    handles_path = tmp_path / "handles.yaml"
    handles_path.write_text("user content")
    status, _, _ = cli_runner("demo", "-o", tmp_path)
    assert status == 2
    assert handles_path.read_text() == "user content"


@pytest.mark.slow
def test_help_imports_no_torch_and_apply_imports_no_lightning():
    script = """
import sys
import iarap.cli.app
assert "torch" not in sys.modules
iarap.apply
assert "lightning" not in sys.modules
assert "scipy" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
