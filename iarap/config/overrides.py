"""Reading, formatting and validating Hydra overrides of the form `key=value`."""

import json
import re
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from iarap.config.identity import INPUT_KEYS, flatten_config
from iarap.config.schema import Config, DeformConfig, PatchStudyConfig
from iarap.errors import InputError

# The settings that a patch study with `match_cubes` derives from marching cubes.
CUBE_MATCHED_KEYS = ("data.radius", "data.surface", "data.near", "data.far")
# The top-level keys that only `iarap train` reads.
TRAIN_ONLY_KEYS = ("tasks", "task", "task_shapes", "reuse", "sweep", "hydra")
# The keys of a stored config that are computed, and cannot be overridden.
DERIVED_KEYS = ("model.name", "job", "preset_name", "inputs")


def get_override_key(override: str) -> str:
    """Return the dotted key of `override`, without Hydra's `+` or `~` prefix."""
    return override.lstrip("+~").partition("=")[0]


def get_override_value(override: str) -> str:
    """Return the unparsed value of `override`."""
    return override.partition("=")[2]


def _format_literal(value: Any) -> str:
    """Return `value` in Hydra's override grammar."""
    if isinstance(value, str):
        if re.fullmatch(r"[\w/-]+", value):
            return value
        escaped = value.replace("'", "\\'")
        return f"'{escaped}'"
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, Real):
        return repr(int(value) if isinstance(value, Integral) else float(value))
    if hasattr(value, "__iter__"):
        return f"[{','.join(map(_format_literal, value))}]"
    return _format_literal(str(value))


def format_overrides(settings: Mapping[str, Any]) -> list[str]:
    """Convert nested `settings`, such as `{"data": {"radius": 0.02}}`, into `["data.radius=0.02"]`."""
    return [f"{key}={_format_literal(value)}" for key, value in flatten_config(settings)]


def normalize_overrides(overrides: Sequence[str]) -> list[str]:
    """Return `overrides` with `+section.key` as `++section.key`, which is valid for existing keys too.

    Raises:
        InputError: If an override removes a setting, or sets one of `DERIVED_KEYS`.
    """
    for override in overrides:
        key = get_override_key(override)
        if override.startswith("~") and not key.startswith("hydra"):
            raise InputError(f"The setting {key} cannot be removed. Assign it a value, or omit the override.")
        if key in DERIVED_KEYS:
            raise InputError(f"The setting {key} is derived from model=NAME and preset=NAME. Set those.")
    return [re.sub(r"^\+(?=(?!hydra)\w+\.)", "++", override) for override in overrides]


def _get_unused_reason(key: str, config: Config) -> str | None:
    """Return a phrase that explains why the job of `config` would ignore `key`, or None if it uses `key`."""
    is_morph_landmarks = key == "landmarks" and config.job == "morph"
    if key in INPUT_KEYS and key not in config.required_input_keys and not is_morph_landmarks:
        return f"is not an input of model={config.model.name}"
    has_task = config.tasks and config.task
    if key in ("shape", "handles") and has_task:
        return "is derived from the task"
    if key in ("tasks", "task") and not has_task:
        return "needs both tasks=DIRECTORY and task=SHAPE/HANDLES"
    if isinstance(config, PatchStudyConfig) and config.match_cubes and key in CUBE_MATCHED_KEYS:
        return "is derived from marching cubes unless match_cubes=false"
    if key == "clip" and config.job not in ("deform", "morph"):
        return "only applies to deforming and morphing"
    if key in ("morph.resolution", "morph.detail") and config.model.name == "matched":
        return "only applies to model=morph"
    if key == "reuse":
        return "only applies to a sweep (-m)"
    is_animation_setting = key.startswith("animation.") and key != "animation.frames"
    if isinstance(config, DeformConfig) and is_animation_setting and not config.is_animated:
        return "needs --frames N or --clip FILE"
    return None


def reject_unused_overrides(override_keys: Sequence[str], config: Config) -> None:
    """Raise InputError if `config` is invalid, or if its job would ignore one of `override_keys`.

    A sweep does not call this, because an override may apply to only some of its jobs.
    """
    config.raise_if_invalid()
    for key in override_keys:
        if reason := _get_unused_reason(key, config):
            raise InputError(f"The setting {key} {reason}, so it would be ignored. Remove it.")


def reject_conflicting_overrides(override_keys: Sequence[str], argument_keys: Sequence[str]) -> None:
    """Raise InputError if one of `override_keys` is among `argument_keys` or `TRAIN_ONLY_KEYS`.

    `argument_keys` are the settings that the arguments of a command or an API call determine.
    """
    for key in override_keys:
        if key in argument_keys:
            raise InputError(f"The setting {key} is given as an argument already. Remove {key}=.")
        top_level_key = key.replace("/", ".").split(".")[0]
        if top_level_key in TRAIN_ONLY_KEYS:
            raise InputError(f"The setting {key} is only for `iarap train`. Use that command, or remove it.")
