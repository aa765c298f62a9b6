"""The presets and the help text of the training settings, and settings that name a `_target_`."""

from pathlib import Path
from typing import Annotated

import pytest
import torch
from hydra.errors import InstantiationException
from omegaconf import OmegaConf

import iarap
from iarap.config.compose import build_config
from iarap.config.parsing import iterate_settings, serialize_config
from iarap.config.schema import instantiate_arguments
from iarap.settings import get_settings
from iarap.training.samplers.patches import PatchSettings

PRESET_PATHS = sorted(Path(__file__).parents[2].glob("conf/preset/*/*.yaml"))
# These preset files name no model. Each is tested through a model whose preset file includes it.
MODEL_BY_INCLUDED_PRESET = {"deformation": "mlp", "morphing": "morph"}


@pytest.mark.parametrize("path", PRESET_PATHS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_preset_is_valid_applied_and_documented(path):
    preset_name = path.parent.name
    model_name = MODEL_BY_INCLUDED_PRESET.get(path.stem, path.stem)
    config = build_config([f"model={model_name}", f"preset={preset_name}"])
    assert config.errors == []
    assert config.preset_name == preset_name

    preset_values = OmegaConf.load(path)
    preset_values.pop("defaults", None)
    config_values = OmegaConf.create(serialize_config(config))
    assert OmegaConf.merge(config_values, preset_values) == config_values

    undocumented_keys = [
        key for key, _, setting in iterate_settings(config) if setting and not setting.description
    ]
    assert undocumented_keys == []


def test_help_lists_value_description_and_range_of_each_setting(cli_runner):
    status, output, _ = cli_runner("train", "--help", "model=nfgp", "data.radius=0.2")
    assert status == 0
    rows = [line.split() for line in output.splitlines() if line.strip()]
    text_by_key = {words[0]: " ".join(words[1:]) for words in rows}
    description = get_settings(PatchSettings)["radius"].description
    assert text_by_key["data.radius"] == f"0.2 {description} a number from 0.0001 to 1"
    assert text_by_key["model.layers"].startswith("8 ")
    assert "loss.bend" in text_by_key


def test_map_annotation_may_name_undefined_type():
    """A type that is imported only under `TYPE_CHECKING` is undefined at run time."""

    class AnnotatedMap(iarap.Map):
        def __init__(
            self,
            gain: Annotated[float, iarap.Range(0, 2)] = 1.0,
            other: UndefinedType | None = None,  # noqa: F821
        ):
            super().__init__()

    assert AnnotatedMap(other=3).settings == {"gain": 1.0, "other": 3}
    with pytest.raises(iarap.InputError, match="from 0 to 2"):
        AnnotatedMap(gain=5)


def test_nested_targets_are_instantiated_without_warning():
    layers = [{"_target_": "torch.nn.ReLU"}, {"_target_": "torch.nn.Tanh"}]
    arguments = instantiate_arguments(
        {"layers": {"_target_": "torch.nn.Sequential", "_args_": layers}, "width": 3}
    )
    assert [type(layer) for layer in arguments["layers"]] == [torch.nn.ReLU, torch.nn.Tanh]
    assert arguments["width"] == 3


def test_nested_target_on_hydra_blocklist_is_rejected():
    with pytest.raises(InstantiationException, match="blacklisted"):
        instantiate_arguments({"width": {"_target_": "builtins.eval", "_args_": ["1 + 1"]}})
