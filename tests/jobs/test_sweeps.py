"""Sweeps, DDP, W&B logging and evaluation, mostly through train.py and evaluate.py."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from support.shapes import BEND_HANDLES, FAST_OVERRIDES, make_bar, make_icosphere
from support.wandb_logs import read_wandb_records

import iarap
from iarap.formats.shape_io import read_shape, write_mesh
from iarap.runtime.devices import acquire_gpu

REPOSITORY_ROOT = Path(__file__).parents[2]
TRAIN_SCRIPT = (sys.executable, REPOSITORY_ROOT / "train.py")
EVALUATE_SCRIPT = (sys.executable, REPOSITORY_ROOT / "evaluate.py")
INSTALLED_TRAIN_COMMAND = (shutil.which("iarap", path=Path(sys.executable).parent), "train")
BAR_OVERRIDES = ("shape=tasks/bar/rest.ply", "handles=tasks/bar/bend.yaml", *FAST_OVERRIDES)
# The two jobs with a negative radius fail.
RADIUS_SWEEP_COMMAND = (
    *TRAIN_SCRIPT,
    "-m",
    *BAR_OVERRIDES,
    "data.radius=-1,0.02,0.1",
    "seed=0,1",
    "name=radii",
)
WANDB_LOG_PATTERN = "wandb/offline-run-*/*.wandb"


def write_bar_task(directory):
    """Write the task directory `directory / "tasks"`, which contains only the task bar/bend."""
    write_mesh(*make_bar(), directory / "tasks/bar/rest.ply")
    (directory / "tasks/bar/bend.yaml").write_text(yaml.safe_dump(BEND_HANDLES))


def run_process(directory, *arguments):
    return subprocess.run(arguments, cwd=directory, capture_output=True, text=True, check=False)


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def read_logged_values(log_path):
    """Return the last JSON-encoded value of each history key in the offline W&B log at `log_path`."""
    return {
        item.key or item.nested_key[0]: item.value_json
        for record in read_wandb_records(log_path)
        for item in record.history.item
    }


@pytest.fixture(scope="module")
def radius_sweep(tmp_path_factory):
    """The working directory and the completed process of `RADIUS_SWEEP_COMMAND`."""
    directory = tmp_path_factory.mktemp("sweep")
    write_bar_task(directory)
    return directory, run_process(directory, *RADIUS_SWEEP_COMMAND)


@pytest.mark.slow
def test_sweep_records_failures_and_skips_finished_jobs(radius_sweep):
    directory, process = radius_sweep
    assert process.returncode == 2
    assert "Traceback" not in process.stderr
    assert process.stdout.count("Done") == 4
    assert process.stdout.count("Failed") == 2
    assert len(list(directory.glob("runs/radii/*/failure.json"))) == 2
    assert run_process(directory, *RADIUS_SWEEP_COMMAND).stdout.count("Already done") == 4


@pytest.mark.slow
def test_sweep_report_shows_means_spreads_and_failures(radius_sweep, cli_runner, tmp_path):
    directory, _ = radius_sweep
    status, stdout, _ = cli_runner("evaluate", directory / "runs/radii", "-o", tmp_path)
    assert status == 0
    assert "0 of 2: 2 failed" in stdout
    assert "±" in stdout

    result_rows = read_csv_rows(tmp_path / "results.csv")
    summary_rows = read_csv_rows(tmp_path / "summary.csv")
    angles = [float(row["angle"]) for row in result_rows if row["data.radius"] == "0.1"]
    assert len(result_rows) == 6
    assert [row["data.radius"] for row in summary_rows] == ["-1", "0.02", "0.1"]
    assert float(summary_rows[2]["angle"]) == pytest.approx(np.mean(angles))
    assert float(summary_rows[2]["angle_spread"]) == pytest.approx(np.std(angles, ddof=1))
    assert {path.name.split("_")[0] for path in tmp_path.glob("*.png")} == {"by", "error", "errors", "losses"}


@pytest.mark.slow
def test_evaluate_compares_meshes_and_escapes_their_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vertices, faces = make_bar()
    filename = "=a|b_$x^$&.ply"
    write_mesh(vertices, faces, Path("rest.obj"))
    write_mesh(1.1 * vertices, faces, Path(filename))
    assert run_process(tmp_path, *EVALUATE_SCRIPT, "rest.obj", filename, "-o", "out").returncode == 0
    (row,) = read_csv_rows(tmp_path / "out/results.csv")
    assert float(row["volume"]) == pytest.approx(33.1, abs=0.01)
    assert row["mesh"] == "'" + filename
    assert r"=a\|b\_\$x^\$\&.ply" in (tmp_path / "out/summary.md").read_text()
    assert r"=a$|$b\_\$x\textasciicircum{}\$\&.ply" in (tmp_path / "out/summary.tex").read_text()

    write_mesh(vertices, faces[1:], Path("other.ply"))
    with pytest.raises(iarap.InputError, match="other faces"):
        iarap.evaluate(["rest.obj", "other.ply"])


@pytest.mark.slow
def test_ddp_results_are_equal_for_both_entry_points(tmp_path):
    write_bar_task(tmp_path)
    overrides = (*BAR_OVERRIDES, "steps=150", "trainer=ddp", "trainer.accelerator=cpu")
    for run_name, entry_point in (("script", TRAIN_SCRIPT), ("installed", INSTALLED_TRAIN_COMMAND)):
        process = run_process(tmp_path, *entry_point, *overrides, f"run={run_name}")
        assert process.returncode == 0, process.stderr
        assert process.stdout.count("Volume error") == 1, process.stderr

    ddp_vertices = read_shape(tmp_path / "script/posed.ply").vertices
    assert np.array_equal(ddp_vertices, read_shape(tmp_path / "installed/posed.ply").vertices)
    shape_path = tmp_path / "tasks/bar/rest.ply"
    single_process = iarap.deform(shape_path, BEND_HANDLES, *FAST_OVERRIDES, "steps=150", "model=mlp")
    assert 1e-4 < np.abs(ddp_vertices - single_process.vertices).max() < 0.03
    assert read_csv_rows(tmp_path / "script/history.csv")[-1]["step"] == "150"
    assert json.loads((tmp_path / "script/metrics.json").read_text())["handle_mean"] < 0.003


@pytest.mark.slow
def test_sweep_rejects_ddp(tmp_path):
    write_bar_task(tmp_path)
    process = run_process(tmp_path, *TRAIN_SCRIPT, "-m", *BAR_OVERRIDES, "trainer=ddp")
    assert process.returncode == 2
    assert "cannot use DDP" in process.stderr


def test_cfg_flag_prints_the_experiment_config(tmp_path, cli_runner):
    write_bar_task(tmp_path)
    status, stdout, _ = cli_runner("train", "experiment=figure11", f"tasks={tmp_path}/tasks", "--cfg", "job")
    assert status == 0
    assert yaml.safe_load(stdout)["name"] == "figure11"


def test_acquired_gpu_is_exclusive_until_released(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=index))
    with acquire_gpu(2) as first_index:
        assert first_index == 0
        with acquire_gpu(2) as second_index:
            assert second_index == 1
        with acquire_gpu(2) as third_index:
            assert third_index == 1


@pytest.mark.slow
def test_experiment_runs_on_a_task_directory(tmp_path):
    write_bar_task(tmp_path)
    # Patches have no error on planar faces, so a sphere replaces the bar.
    write_mesh(*make_icosphere(5), tmp_path / "tasks/bar/rest.ply")
    process = run_process(
        tmp_path, *TRAIN_SCRIPT, "experiment=figure10", "tasks=tasks", "data.resolution=24,48"
    )
    assert process.returncode == 0, process.stderr
    groups = iarap.evaluate([tmp_path / "runs/figure10"]).groups
    assert len(groups) == 4  # two disk distributions at two resolutions

    def list_metric_means(metric, resolution):
        return [
            group.statistics(metric)[0] for group in groups if group.settings["data.resolution"] == resolution
        ]

    for metric in ("patch_error_mean", "cubes_error_mean"):
        assert max(list_metric_means(metric, resolution=48)) < min(list_metric_means(metric, resolution=24))


@pytest.mark.slow
def test_caller_wandb_run_stays_open_and_separate(tmp_path, private_wandb):
    script = f"""
import iarap, wandb
caller_run = wandb.init(mode="offline")
overrides = *{FAST_OVERRIDES}, "logger=wandb", "logger.offline=true"
iarap.deform("tasks/bar/rest.ply", "tasks/bar/bend.yaml", *overrides, run="job")
assert wandb.run is caller_run
caller_run.log({{"caller_metric": 1}})
caller_run.finish()
"""
    write_bar_task(tmp_path)
    process = run_process(tmp_path, sys.executable, "-c", script)
    assert process.returncode == 0, process.stderr
    (caller_log_path,) = tmp_path.glob(WANDB_LOG_PATTERN)
    (job_log_path,) = tmp_path.glob(f"job/{WANDB_LOG_PATTERN}")
    caller_keys = read_logged_values(caller_log_path).keys()
    job_keys = read_logged_values(job_log_path).keys()
    assert "caller_metric" in caller_keys - job_keys
    assert "train/loss" in job_keys - caller_keys


@pytest.mark.slow
def test_each_sweep_job_logs_a_separate_wandb_run(tmp_path, private_wandb):
    write_bar_task(tmp_path)
    overrides = ("seed=0,1", "logger=wandb", "logger.offline=true", "hydra.launcher.n_jobs=1", "name=pair")
    process = run_process(tmp_path, *TRAIN_SCRIPT, "-m", *BAR_OVERRIDES, *overrides)
    assert process.returncode == 0, process.stderr
    log_paths = sorted(tmp_path.glob(f"runs/pair/*/{WANDB_LOG_PATTERN}"))
    assert len(log_paths) == 2
    for seed, log_path in enumerate(log_paths):
        wandb_run = next(record.run for record in read_wandb_records(log_path) if record.HasField("run"))
        config = {item.key: json.loads(item.value_json) for item in wandb_run.config.update}
        assert wandb_run.run_group == "pair"
        assert config["seed"] == seed
        assert config["data"]["radius"] == 0.03

        logged_values = read_logged_values(log_path)
        metrics = json.loads((log_path.parents[2] / "metrics.json").read_text())
        assert float(logged_values["result/angle"]) == metrics["angle"]
        assert {"train/loss", "error/volume", "picture", "mesh"} < logged_values.keys()
        assert {path.suffix for path in log_path.parent.glob("files/media/*/*")} == {".png", ".glb"}


def test_run_with_changed_handles_replaces_the_earlier_run(tmp_path):
    (tmp_path / "multirun.yaml").touch()
    handles_path = tmp_path / "handles.json"
    for offset, run_name in enumerate(("old", "new")):
        handles_path.write_text(json.dumps([{"select": {"vertices": [0]}, "translate": [offset, 0, 0]}]))
        iarap.deform(make_bar(), handles_path, run=tmp_path / run_name)
    report = iarap.evaluate(tmp_path)
    assert {record.path.name: record.status for record in report.records} == {"old": "replaced", "new": "ok"}
    assert report.groups[0].status_summary == "1"
