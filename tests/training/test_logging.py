"""The names and intervals of logged values, and the W&B logger's login check and resumption."""

import json
import os

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from support.shapes import BEND_HANDLES, FAST_OVERRIDES, make_bar
from support.wandb_logs import read_wandb_records
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import iarap
from iarap.training.wandb_logger import WandbRun

DUMMY_API_KEY = "0123456789abcdef0123456789abcdef01234567"  # it has the valid format, but is no real key
SMALL_MLP_OVERRIDES = ("model=mlp", "model.width=8", "data.pool=600")


class FailingCallback(Callback):
    """A callback that raises RuntimeError at the step given by the environment variable FAIL_AT_STEP.

    A constructor argument would be stored in the config, which must be equal when the run resumes.
    """

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == int(os.environ["FAIL_AT_STEP"]):
            raise RuntimeError("injected failure")


class DropoutMap(iarap.Map):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(3, 3))

    def forward(self, points):
        return points + 0.1 * self.layers(points)


def find_run_record(records):
    return next(record.run for record in records if record.HasField("run"))


def get_history_row(record):
    """Return the JSON-encoded values that `record` logs, by name."""
    return {item.key or item.nested_key[0]: item.value_json for item in record.history.item}


def test_resumed_job_continues_its_wandb_run(tmp_path, private_wandb, monkeypatch):
    run_directory = tmp_path / "run"
    overrides = (
        *SMALL_MLP_OVERRIDES,
        "steps=30",
        "trainer.checkpoint_seconds=0",
        "logger=wandb",
        "logger.offline=true",
        f"callbacks.failure._target_={__name__}.FailingCallback",
    )
    monkeypatch.setenv("FAIL_AT_STEP", "26")  # five steps after the last checkpoint
    with pytest.raises(RuntimeError, match="injected failure"):
        iarap.deform(make_bar(), BEND_HANDLES, *overrides, run=run_directory)
    monkeypatch.setenv("FAIL_AT_STEP", "-1")
    iarap.deform(make_bar(), BEND_HANDLES, *overrides, run=run_directory, resume=True)

    log_paths = run_directory.glob("wandb/offline-run-*/*.wandb")
    first_path, second_path = sorted(log_paths, key=lambda path: path.stat().st_mtime)
    first_records = list(read_wandb_records(first_path))
    second_records = list(read_wandb_records(second_path))
    run_id = json.loads((run_directory / "wandb.json").read_text())["id"]
    assert find_run_record(first_records).run_id == run_id
    assert find_run_record(second_records).run_id == run_id
    assert "version" in {item.key for item in find_run_record(second_records).config.update}

    rows = [get_history_row(record) for record in first_records + second_records]
    logged_steps = [int(row["trainer/global_step"]) for row in rows if "train/loss" in row]
    assert logged_steps == list(range(30))
    area_names = {name for row in rows for name in row if "area" in name}
    assert area_names == {"loss/area", "error/area", "result/area"}


def test_missing_wandb_login_is_rejected_before_writing_files(tmp_path, private_wandb, monkeypatch):
    monkeypatch.setattr("wandb.init", lambda **_: pytest.fail("W&B was started"))
    with pytest.raises(iarap.InputError, match="needs a login"):
        iarap.deform(make_bar(), BEND_HANDLES, *FAST_OVERRIDES, "logger=wandb", run=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("logger", ["wandb", "csv,wandb"])
def test_sweep_without_wandb_login_launches_no_jobs(logger, tmp_path, private_wandb, cli_runner, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hydra.main", lambda *_, **__: pytest.fail("The sweep was launched"))
    status, _, stderr = cli_runner(
        "train", "-m", "shape=a.ply", "handles=h.yaml", "seed=0,1", f"logger={logger}"
    )
    assert status == 2
    assert "wandb login" in stderr
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    "login_source", ["WANDB_MODE=offline", "WANDB_MODE=disabled", f"WANDB_API_KEY={DUMMY_API_KEY}", "netrc"]
)
def test_login_check_accepts_credentials_and_offline_modes(
    login_source, tmp_path, private_wandb, monkeypatch
):
    import wandb

    with pytest.raises(iarap.InputError, match="needs a login"):
        WandbRun.check_ready()
    wandb.teardown()
    if login_source == "netrc":
        host = os.environ["WANDB_BASE_URL"].removeprefix("http://")
        (tmp_path / "netrc").write_text(f"machine {host}\n  login user\n  password {DUMMY_API_KEY}\n")
    else:
        variable, value = login_source.split("=")
        monkeypatch.setenv(variable, value)
    WandbRun.check_ready()


def test_wandb_logger_overrides_only_console_setting(private_wandb, monkeypatch):
    """All W&B settings except `console`, including those for system metrics, keep their default values."""

    def raise_overridden_settings(settings, **_):
        raise LookupError(settings.model_fields_set)

    monkeypatch.setattr("wandb.init", raise_overridden_settings)
    with pytest.raises(LookupError) as exception_info:
        WandbRun(offline=True)
    assert exception_info.value.args[0] == {"console"}


def test_short_run_logs_losses_errors_and_results_under_distinct_names(tmp_path):
    overrides = (*SMALL_MLP_OVERRIDES, "steps=100", "logger=tensorboard")
    result = iarap.deform(make_bar(), BEND_HANDLES, *overrides, run=tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    names = [name for name in events.Tags()["scalars"] if "area" in name or name.startswith("train/")]
    assert {name: len(events.Scalars(name)) for name in names} == {
        "train/loss": 50,
        "train/lr": 50,
        "loss/area": 50,
        "error/area": 10,
        "result/area": 1,
    }
    measured_steps = [row["step"] for row in result.history if "area_error" in row]
    assert measured_steps == list(range(10, 101, 10))
    expected_rates = [0.025 * iarap.Schedule().compute_lr_factor(step, 100) for step in range(1, 100, 2)]
    assert [row["lr"] for row in result.history] == pytest.approx(expected_rates)


def test_callback_can_monitor_loss_term_with_train_prefix():
    overrides = (
        *SMALL_MLP_OVERRIDES,
        "callbacks=early_stopping",
        "callbacks.early_stopping.monitor=train/arap",
        "callbacks.early_stopping.min_delta=1e9",
        "trainer.measure_every=2",
    )
    result = iarap.deform(make_bar(), BEND_HANDLES, *overrides)
    assert result.history[-1]["step"] == 8


def test_error_measurements_do_not_affect_result():
    overrides = (f"model._target_={__name__}.DropoutMap", "steps=25", "data.pool=600")
    measured_often = iarap.deform(make_bar(), BEND_HANDLES, *overrides, "trainer.log_every=1")
    measured_once = iarap.deform(make_bar(), BEND_HANDLES, *overrides, "trainer.log_every=1000")
    assert sum("angle_error" in row for row in measured_often.history) == 3
    assert sum("angle_error" in row for row in measured_once.history) == 1
    assert np.array_equal(measured_often.vertices, measured_once.vertices)


@pytest.mark.parametrize(
    "overrides", [("model=graph", "model.cells=800"), ("model=arap", "model.tolerance=0")]
)
def test_solver_without_trainer_records_error_history(overrides):
    result = iarap.deform(make_bar(), BEND_HANDLES, *overrides, steps=80)
    angle_errors = [row["angle_error"] for row in result.history if "angle_error" in row]
    assert len(set(angle_errors)) >= 6
    assert angle_errors[-1] == pytest.approx(result.metrics["angle"], rel=0.3)
