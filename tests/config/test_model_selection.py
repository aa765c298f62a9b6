"""The model that `model=auto` selects."""

import pytest
import yaml
from support.shapes import BEND_HANDLES, compute_capsule_sdf

from iarap.config.compose import build_config


def write_experiment(config_directory, settings):
    """Write `settings` to `config_directory` as the config `experiment=custom`."""
    path = config_directory / "experiment/custom.yaml"
    path.parent.mkdir()
    path.write_text("# @package _global_\n" + yaml.safe_dump(settings))


@pytest.mark.parametrize(
    ("overrides", "expected_model"),
    [
        ([], "graph"),
        (["data.radius=0.05", "steps=7", "model.cells=900", "preset=best", "logger=tensorboard"], "graph"),
        (["trainer=cpu", "trainer.devices=1", "trainer.threads=1", "fit_first=false"], "graph"),
        (["preset=paper"], "mlp"),
        (["trainer=ddp"], "mlp"),
        (["trainer.precision=64"], "mlp"),
        (["loss.arap=1"], "mlp"),
        (["optimizer.lr=0.1"], "mlp"),
        (["model.width=8"], "mlp"),
        (["data.pool=12000"], "mlp"),
        (["fit_first=true"], "mlp"),
        (["callbacks=learning_rate"], "mlp"),
    ],
)
def test_auto_selects_graph_unless_an_override_requires_training(overrides, expected_model):
    config = build_config(overrides, "shape.ply")
    assert config.model.name == expected_model
    assert not config.errors


@pytest.mark.parametrize("shape", ["field.safetensors", compute_capsule_sdf], ids=["path", "callable"])
def test_auto_selects_invertible_for_a_field(shape):
    assert build_config([], shape).model.name == "invertible"


def test_model_of_handle_file_replaces_auto_but_not_an_explicit_model():
    handles = BEND_HANDLES | {"model": "invertible"}
    assert build_config([], "shape.ply", handles=handles).model.name == "invertible"
    assert build_config(["model=mlp"], "shape.ply", handles=handles).model.name == "mlp"


def test_auto_reads_the_shape_from_overrides():
    assert build_config(["shape=shape.ply"]).model.name == "graph"
    assert build_config(["shape=field.safetensors"]).model.name == "invertible"


@pytest.mark.parametrize(
    ("settings", "expected_model"),
    [
        ({"data": {"radius": 0.05}}, "graph"),
        ({"model": {"cells": 900}}, "graph"),
        ({"loss": {"arap": 2.0}}, "mlp"),
        ({"optimizer": {"lr": 0.123}}, "mlp"),
        ({"model": {"width": 8}}, "mlp"),
        ({"data": {"pool": 1234}}, "mlp"),
        ({"fit_first": True}, "mlp"),
        ({"defaults": [{"override /preset": "paper"}]}, "mlp"),
        ({"defaults": [{"override /trainer": "ddp"}]}, "mlp"),
        ({"defaults": [{"override /model": "arap"}]}, "arap"),
    ],
)
def test_auto_considers_an_experiment_in_the_config_directory(tmp_path, settings, expected_model):
    write_experiment(tmp_path, settings | {"steps": 7})
    config = build_config(["experiment=custom"], "shape.ply", tmp_path)
    assert config.model.name == expected_model
    assert config.steps == 7
    assert not config.errors
