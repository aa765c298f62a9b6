"""Backward compatibility with the files of each released format version. Never regenerate those files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import iarap
from iarap.morphing.morph import Morph

VERSION_DIRECTORIES = sorted(Path(__file__).parent.glob("version_*"))
POINTS = torch.tensor([[0.3, -0.1, 0.2], [-0.6, 0.1, 0.05]], dtype=torch.float64)

# Version 2 changed only a run's config and checkpoint. Its `stopped.run` ends within the second epoch.
VERSION_2_DIRECTORY = Path(__file__).with_name("version_2")
STOPPED_RUN_OVERRIDES = (
    "model=mlp",
    "model.width=4",
    "model.depth=1",
    "model.octaves=1",
    "data.pool=300",
    "steps=8",
    "trainer.log_every=2",
    "trainer.measure_every=3",
    "trainer.checkpoint_seconds=0",
)
STOPPED_RUN_OUTPUTS = [0.308424, 0.029337, 0.199615, -0.608931, 0.13963, 0.048486]  # at `POINTS`


def list_stored_models():
    """Return each stored model's path, with the outputs at `POINTS` that its values.json records."""
    cases = []
    for directory in VERSION_DIRECTORIES:
        outputs_by_name = json.loads((directory / "values.json").read_text())
        for name, outputs in outputs_by_name.items():
            path = directory / name
            cases.append(pytest.param(path, outputs, id=f"{directory.name}/{path.stem}"))
    return cases


def resume_stopped_run(directory, *overrides):
    shape_path = directory / "box.obj"
    handles_path = directory / "handles.yaml"
    return iarap.deform(shape_path, handles_path, *overrides, run=directory / "stopped.run", resume=True)


@pytest.mark.parametrize(("path", "expected_outputs"), list_stored_models())
def test_stored_model_reproduces_recorded_outputs(path, expected_outputs):
    model = iarap.load(path)
    outputs = model(POINTS[:, :2], 0.4) if isinstance(model, Morph) else model(POINTS)
    assert outputs.flatten().tolist() == pytest.approx(expected_outputs, abs=1e-4)


@pytest.mark.parametrize("version_directory", VERSION_DIRECTORIES, ids=lambda path: path.name)
def test_stored_runs_can_be_evaluated_and_resumed(version_directory, tmp_path):
    directory = shutil.copytree(version_directory, tmp_path / "copy")
    report = iarap.evaluate(directory, tmp_path / "report")
    assert [record.status for record in report.records] == ["unmet", "unfinished"]
    expected_plots = {"error_maps", "losses"}
    if version_directory == VERSION_2_DIRECTORY:  # version 1 measured the errors only once
        expected_plots.add("errors")
    assert {path.stem.split("_box")[0] for path in tmp_path.glob("report/*.png")} == expected_plots

    resumed = resume_stopped_run(directory)
    assert "recorded no version" in resumed.notes[0]
    finished_history = report.records[0].run_directory.read_history()
    assert resumed.history[:2] == finished_history[:2]
    assert resumed.history[-1]["step"] == 8
    finished_map = iarap.load(directory / "finished.run")
    assert torch.allclose(resumed.map(POINTS), finished_map(POINTS), atol=0.02)


def test_stored_run_resumes_at_checkpoint_step_with_its_schedule(tmp_path):
    directory = shutil.copytree(VERSION_2_DIRECTORY, tmp_path / "copy")
    trained_steps = []

    def record_step(module, arguments):
        if isinstance(module, iarap.Loss):
            _, _, step, _ = arguments
            trained_steps.append(step)

    with torch.nn.modules.module.register_module_forward_pre_hook(record_step):
        resumed = resume_stopped_run(directory)
    assert trained_steps == [5, 6, 7]
    assert [row["step"] for row in resumed.history] == [2, 3, 4, 6, 8]
    finished_map = iarap.load(directory / "finished.run")
    assert torch.allclose(resumed.map(POINTS), finished_map(POINTS), atol=5e-4)


def test_stored_checkpoint_restores_module():
    module = iarap.DeformModule.load_from_checkpoint(
        VERSION_2_DIRECTORY / "stopped.run/checkpoint.ckpt", map_location="cpu", weights_only=True
    )
    assert module.network.settings["width"] == 4
    assert isinstance(module.loss, iarap.ArapLoss)
    assert module(POINTS).flatten().tolist() == pytest.approx(STOPPED_RUN_OUTPUTS, abs=1e-4)


def test_setting_missing_from_stored_config_has_its_default(tmp_path):
    directory = shutil.copytree(VERSION_2_DIRECTORY, tmp_path / "copy")
    config_path = directory / "stopped.run/config.yaml"
    config = yaml.safe_load(config_path.read_text())
    del config["loss"]["boost_every"]
    config_path.write_text(yaml.safe_dump(config))
    with pytest.raises(iarap.InputError, match=r"other loss\.boost_every\."):
        resume_stopped_run(directory, *STOPPED_RUN_OVERRIDES, "loss.boost_every=3")
    assert resume_stopped_run(directory, *STOPPED_RUN_OVERRIDES).history[-1]["step"] == 8
