"""The rule by which `model=auto` selects the model of a deform job."""

from collections.abc import Mapping
from typing import Any

from iarap.formats.weights import is_field
from iarap.geometry.patches.disks import DiskSettings
from iarap.handles.parsing import read_requested_model
from iarap.models.maps.mlp import MlpMap
from iarap.settings import get_settings
from iarap.solvers.graph.settings import GraphSettings
from iarap.training.samplers.patches import PatchSettings
from iarap.training.settings import TrainerSettings

# The `data` settings that only apply when a Trainer samples batches.
PATCH_SAMPLING_KEYS = get_settings(PatchSettings).keys() - get_settings(DiskSettings).keys()
# Keys that need a trained network unless they have one of these values.
VALUES_WITHOUT_TRAINING = {
    "trainer": ("default", "cpu", "gpu"),
    "trainer.devices": ("1",),
    "callbacks": ("null",),
    "fit_first": ("false",),
}


def _requires_training(key: str, value: str) -> bool:
    """Return whether the setting `key=value` only applies to a trained network."""
    if key in VALUES_WITHOUT_TRAINING:
        return value.lower() not in VALUES_WITHOUT_TRAINING[key]
    section, _, name = key.partition(".")
    match section:
        case "loss" | "optimizer" | "callbacks":
            return True
        case "model":
            return name == "_target_" or name in get_settings(MlpMap).keys() - get_settings(GraphSettings)
        case "data":
            return name in PATCH_SAMPLING_KEYS
        case "trainer":
            return name not in get_settings(TrainerSettings)
    return False


def select_model(shape: Any, handles: Any, settings: Mapping[str, str], graph_has_preset: bool) -> str:
    """Return the name of the model that `model=auto` selects for `shape`.

    A model named in `handles` takes precedence. Otherwise a field selects `invertible`. Any other shape
    selects `mlp` if one of `settings` requires training or `graph_has_preset` is false, and `graph` if not.

    Args:
        shape: The job's shape, or its path.
        handles: The job's handles, or their path.
        settings: The values that the user gave, by dotted key.
        graph_has_preset: Whether the chosen preset exists for `model=graph`.
    """
    if requested_model := read_requested_model(handles):
        return requested_model
    if is_field(shape):
        return "invertible"
    if not graph_has_preset or any(_requires_training(key, value) for key, value in settings.items()):
        return "mlp"
    return "graph"
