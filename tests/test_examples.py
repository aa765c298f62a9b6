"""The scripts and configs in examples/, run as their docstrings describe."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.shapes import make_bar
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import iarap
from iarap.formats.shape_io import read_shape

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "examples"
IARAP_COMMAND = (sys.executable, "-m", "iarap")
BLOB_MAP_ARGUMENTS = ("--config-dir", EXAMPLES_DIRECTORY / "own_map/conf", "model=blobs", "data.pool=1000")

pytestmark = pytest.mark.slow


def run_command(directory, *command):
    """Run `command` in `directory`, with the example map's module importable, and return the process."""
    environment = os.environ | {"PYTHONPATH": str(EXAMPLES_DIRECTORY / "own_map")}
    return subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True, check=False
    )


def compute_tip_error(posed_path):
    """Return the error of the mesh at `posed_path` in the mean y of the `BEND_HANDLES` tip vertices."""
    rest_vertices = make_bar().vertices
    is_tip = rest_vertices[:, 0] > 0.8
    # The tip rotates by 30 degrees about its center at x = 0.93, and is translated by 0.45 along y.
    expected_y = 0.45 + 0.5 * (rest_vertices[is_tip, 0].mean() - 0.93)
    return abs(read_shape(posed_path).vertices[is_tip, 1].mean() - expected_y)


@pytest.fixture
def input_overrides(bar_task_paths, tmp_path):
    """The overrides that name the bar and its handles, relative to `tmp_path`."""
    shape_path, _ = bar_task_paths
    shape_path.rename(tmp_path / "bar.ply")
    return "shape=bar.ply", "handles=handles.yaml"


def test_custom_trainer_example_logs_and_deforms(bar_task_paths, tmp_path):
    process = run_command(tmp_path, sys.executable, EXAMPLES_DIRECTORY / "own_trainer.py", *bar_task_paths)
    assert process.returncode == 0, process.stderr
    events = EventAccumulator(str(tmp_path / "runs/own_trainer/version_0")).Reload()
    assert [event.step for event in events.Scalars("train/loss")][:2] == [49, 99]
    assert events.Scalars("error/handle_mean")[-1].value < 0.005
    assert compute_tip_error(tmp_path / "runs/own_trainer/posed.ply") < 0.02


def test_custom_sdf_example_deforms_field(tmp_path):
    process = run_command(tmp_path, sys.executable, EXAMPLES_DIRECTORY / "own_sdf.py")
    assert process.returncode == 0, process.stderr
    tip_value = float(process.stdout.split()[-1])
    assert abs(tip_value) < 0.04  # the undeformed field is 0.2 there
    assert read_shape(tmp_path / "bent.ply").vertices[:, 1].max() == pytest.approx(0.6, abs=0.05)


def test_custom_map_example_runs_in_sweep_and_loads_by_entry_point(input_overrides, tmp_path):
    sweep_overrides = ("model.count=60,120", "loss.stay.weight=0,1", "steps=200", "name=blobs")
    arguments = (*BLOB_MAP_ARGUMENTS, *input_overrides, *sweep_overrides)
    process = run_command(tmp_path, *IARAP_COMMAND, "train", "-m", *arguments)
    assert process.returncode == 0, process.stderr
    report = iarap.evaluate(tmp_path / "runs/blobs")
    assert report.table[0][:3] == ["Model count", "Loss stay weight", "Runs"]
    assert len(report.groups) == 4
    unpenalized_run = report.groups[2].records[0]
    penalized_run = report.groups[3].records[0]
    assert unpenalized_run.metrics["handle_mean"] < 0.01
    assert unpenalized_run.run_directory.read_history()[-1]["stay"] == 0
    assert penalized_run.metrics["handle_mean"] > unpenalized_run.metrics["handle_mean"]

    # The stored map names only its kind, so the command needs an entry point to find the class.
    apply_command = (*IARAP_COMMAND, "apply", unpenalized_run.path, "bar.ply", "-o", "posed.ply")
    assert "no class is registered as 'blob_map'" in run_command(tmp_path, *apply_command).stderr
    metadata_directory = tmp_path / "blobs-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: blobs\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text("[iarap.models]\nblob_map = blobs:BlobMap\n")
    assert run_command(tmp_path, *apply_command).returncode == 0
    assert compute_tip_error(tmp_path / "posed.ply") < 0.02


def test_custom_map_example_trains_with_ddp(input_overrides, tmp_path):
    ddp_overrides = ("steps=200", "trainer=ddp", "trainer.accelerator=cpu", "run=ddp_run")
    arguments = (*BLOB_MAP_ARGUMENTS, *input_overrides, *ddp_overrides)
    process = run_command(tmp_path, *IARAP_COMMAND, "train", *arguments)
    assert process.returncode == 0, process.stderr
    metrics = json.loads((tmp_path / "ddp_run/metrics.json").read_text())
    assert metrics["handle_mean"] < 0.01
    checkpoint = torch.load(tmp_path / "ddp_run/checkpoint.ckpt", weights_only=True)
    parameter_group = checkpoint["optimizer_states"][0]["param_groups"][0]
    assert parameter_group["decoupled_weight_decay"]  # the example's optimizer is AdamW
