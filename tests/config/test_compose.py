"""Composing a config with Hydra."""

from contextlib import nullcontext
from unittest.mock import Mock

import hydra
import pytest
from hydra.core.global_hydra import GlobalHydra

from iarap.config.compose import build_config
from iarap.errors import InputError


@pytest.mark.parametrize(
    ("overrides", "shape", "expected_model"),
    [
        ([], "shape.ply", "graph"),
        (["model=auto", "loss.arap=1"], "shape.ply", "mlp"),
        (["model=auto"], "field.safetensors", "invertible"),
        (["model=arap"], "shape.ply", "arap"),
    ],
)
def test_build_config_composes_once_given_a_shape(monkeypatch, overrides, shape, expected_model):
    compose_spy = Mock(wraps=hydra.compose)
    monkeypatch.setattr(hydra, "compose", compose_spy)
    assert build_config(overrides, shape).model.name == expected_model
    assert compose_spy.call_count == 1


@pytest.mark.parametrize("is_valid", [True, False], ids=["valid", "invalid"])
def test_build_config_preserves_an_initialized_hydra(tmp_path, is_valid):
    (tmp_path / "application.yaml").write_text("batch_size: 32")
    with hydra.initialize_config_dir(str(tmp_path)):
        caller_hydra = GlobalHydra.instance().hydra
        with nullcontext() if is_valid else pytest.raises(InputError, match="model/missing"):
            build_config(["model=graph" if is_valid else "model=missing"])
        assert GlobalHydra.instance().hydra is caller_hydra
        assert hydra.compose("application") == {"batch_size": 32}
    assert not GlobalHydra.instance().is_initialized()


def test_build_config_leaves_hydra_uninitialized():
    build_config(["model=graph"])
    assert not GlobalHydra.instance().is_initialized()


def test_missing_config_directory_is_rejected(tmp_path):
    with pytest.raises(InputError, match="missing: no such config directory"):
        build_config([], "shape.ply", tmp_path / "missing")


def test_resolver_error_keeps_its_message(cli_runner):
    status, _, stderr = cli_runner("train", "experiment=table1")
    assert status == 2
    assert "needs a task directory" in stderr
