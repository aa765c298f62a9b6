"""Building a typed config with Hydra, from overrides or from a stored run."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.conf import HydraConf
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from iarap.config.identity import flatten_config
from iarap.config.model_selection import PATCH_SAMPLING_KEYS, select_model
from iarap.config.overrides import format_overrides, get_override_key, get_override_value, normalize_overrides
from iarap.config.parsing import build_unknown_setting_error, parse_config, serialize_config
from iarap.config.schema import JOB_CONFIG_CLASSES, Config, DeformConfig
from iarap.config.tasks import find_task_files, format_task_sweep
from iarap.errors import InputError
from iarap.settings import get_settings

# The sections whose keys depend on a `_target_`.
COMPONENT_SECTIONS = ("model", "loss", "logger", "callbacks")
# The sections that are null for a model that does not use them.
OPTIONAL_SECTIONS = ("data", "loss", "optimizer", "fit")
# The config groups that are composed before the model's file.
SHARED_CONFIG_GROUPS = ("trainer", "logger", "callbacks")
PRESET_NAMES = ("default", "best", "paper", "paper_cpu")
# By model, the values of settings that a stored run lacks, where they differ from those in the model's file.
LEGACY_DEFAULTS = {"nfgp": {"model": {"norms": "bounded", "sharpness": 1.0}, "loss": {"tolerance": None}}}


def _store_schema(group: str | None, option: str, defaults: dict[str, Any]) -> None:
    """Register `defaults` as a Hydra config whose sections accept any key."""
    node = OmegaConf.create(defaults)
    for key, value in defaults.items():
        if isinstance(value, dict):
            OmegaConf.set_struct(node[key], False)
    ConfigStore.instance().store(option, node, group, "_global_", replace=True)


@cache
def register_schemas() -> None:
    """Register each job's defaults as the config `job/NAME`. `parse_config` validates the sections' keys."""
    for job_name, config_class in JOB_CONFIG_CLASSES.items():
        defaults = serialize_config(config_class())
        defaults |= {section: {} for section in COMPONENT_SECTIONS}
        del defaults["inputs"], defaults["preset_name"]
        shared_defaults = {group: defaults.pop(group) for group in SHARED_CONFIG_GROUPS}
        _store_schema("job", job_name, defaults)
        _store_schema(None, "shared", shared_defaults)
    OmegaConf.register_resolver("tasks_in", format_task_sweep, replace=True)


def _convert_hydra_error(error: Exception, model_name: str) -> InputError:
    """Return the InputError that describes a Hydra or OmegaConf `error`."""
    unknown_key = getattr(error.__cause__, "full_key", None)
    if unknown_key:
        known_keys = [
            key
            for config_class in JOB_CONFIG_CLASSES.values()
            for key in get_settings(config_class)
            if key != unknown_key
        ]
        return build_unknown_setting_error(unknown_key, known_keys, model_name)
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, InputError):  # A resolver such as `tasks_in` raised it.
            return cause
        cause = cause.__cause__ or cause.__context__
    return InputError(f"The settings are invalid: {' '.join(str(error).split())}")


@contextmanager
def translate_hydra_errors(model_name: str = "auto") -> Iterator[None]:
    """Convert Hydra's exceptions into an InputError that names the setting, and `model_name` if relevant."""
    try:
        yield
    except MissingConfigException as error:
        remedy = f" Choose from {', '.join(error.options)}." if error.options else ""
        raise InputError(f"There is no config {error.missing_cfg_file!r}.{remedy}") from None
    except OverrideParseException as error:
        raise InputError(
            f"Cannot parse the override {error.override!r}: expected key=value, as in steps=500."
        ) from None
    except (HydraException, OmegaConfBaseException) as error:
        raise _convert_hydra_error(error, model_name) from None


def _get_model_name(overrides: Sequence[str]) -> str:
    """Return the value of the last `model=` in `overrides`, or `auto`."""
    for override in reversed(overrides):
        if get_override_key(override) == "model":
            return get_override_value(override)
    return "auto"


def compose_config(
    overrides: Sequence[str], config_dir: Path | None = None, config_name: str = "train"
) -> DictConfig:
    """Compose an untyped config, and restore the caller's global Hydra state afterwards.

    Args:
        overrides: Hydra overrides, such as `steps=500`.
        config_dir: A directory of additional configs.
        config_name: The name of the primary config file, without its suffix.

    Returns:
        The composed config, including its `hydra` section.
    """
    register_schemas()
    search_overrides = []
    if config_dir:
        if not config_dir.is_dir():
            raise InputError(f"{config_dir}: no such config directory. Check the path.")
        search_overrides = format_overrides({"hydra.searchpath": [f"file://{config_dir.resolve()}"]})
    caller_state = copy.copy(GlobalHydra.instance())
    GlobalHydra.instance().clear()
    try:
        with translate_hydra_errors(_get_model_name(overrides)), hydra.initialize_config_module("iarap.conf"):
            all_overrides = [*search_overrides, *normalize_overrides(overrides)]
            return hydra.compose(config_name, all_overrides, return_hydra_config=True)
    finally:
        GlobalHydra.set_instance(caller_state)


def _resolve_document(config: DictConfig, choices: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` as a dict without the `hydra` section, with the model and preset names of `choices`."""
    with translate_hydra_errors():
        job_config = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        container = OmegaConf.to_container(job_config, resolve=True, throw_on_missing=True)
    document = cast(dict[str, Any], container)
    document["model"].setdefault("name", choices["model"])
    document["preset_name"] = choices["preset"]
    return document


def _has_preset(preset_name: str, model_name: str, user_directories: Sequence[Path]) -> bool:
    """Return whether the preset `preset_name` applies to the model `model_name`.

    A preset with a directory, built in or under `user_directories`, applies only if that has MODEL_NAME.yaml.
    """
    config_roots = [Path(str(files("iarap.conf"))), *user_directories]
    candidates = [root / "preset" / preset_name for root in config_roots]
    directories = [candidate for candidate in candidates if candidate.is_dir()]
    return not directories or any((directory / f"{model_name}.yaml").exists() for directory in directories)


def _remove_unused_defaults(document: dict[str, Any], override_keys: Sequence[str]) -> None:
    """Remove the defaults that the job does not use from `document`, in place."""
    fits_field = document.get("fit_first") or document.get("study", {}).get("noise")
    if "fit" in document and not fits_field:
        document["fit"] = None
    uses_solver = document["job"] == "deform" and document["optimizer"] is None
    if uses_solver and isinstance(document["data"], dict):
        # A solver samples no batches. A sampling key that the user set is kept, so that parsing rejects it.
        defaults = serialize_config(DeformConfig())["data"]
        document["data"] = {
            name: value
            for name, value in document["data"].items()
            if name not in PATCH_SAMPLING_KEYS or value != defaults[name] or f"data.{name}" in override_keys
        }


def _find_inapplicable_keys(
    document: Mapping[str, Any], config: Config, override_keys: Sequence[str]
) -> list[str]:
    """Return the keys that the user set in `document`, but that do not apply to the model of `config`."""
    null_sections = [section for section in OPTIONAL_SECTIONS if document.get(section, {}) is None]
    keys = [key for key in override_keys if key.split(".")[0] in null_sections]
    if config.optimizer is None:  # No Trainer runs.
        keys += [f"trainer.{name}" for name in config.trainer.extra]
        if config.callbacks:
            keys.append("callbacks")
        if document.get("fit_first"):
            keys.append("fit_first")
    return keys


def _build_inapplicable_key_error(key: str, config: Config) -> InputError:
    if not key.startswith("fit."):
        return build_unknown_setting_error(key, [], config.model.name)
    requirement = "fit_first=true" if config.job == "deform" else "study.noise above 0"
    return InputError(f"The setting {key} needs {requirement}. Add that, or remove {key}.")


def _parse_document(document: dict[str, Any], override_keys: Sequence[str]) -> Config:
    """Return the typed config of `document`, in which the user set `override_keys`."""
    if "model._target_" in override_keys:
        document["model"]["name"] = str(document["model"]["_target_"]).rpartition(".")[2]
    _remove_unused_defaults(document, override_keys)
    config = parse_config(document)
    for key in _find_inapplicable_keys(document, config, override_keys):
        config.errors.append(_build_inapplicable_key_error(key, config))
    return config


def _replace_auto_model(
    overrides: Sequence[str],
    shape: Any,
    handles: Any,
    config_dir: Path | None,
    file_settings: Mapping[str, str] | None = None,
) -> list[str]:
    """Return `overrides` with the model that `auto` selects. `file_settings` come from config files."""
    other_overrides = [override for override in overrides if get_override_key(override) != "model"]
    settings = dict(file_settings or {})
    for override in other_overrides:
        settings[get_override_key(override)] = get_override_value(override)
    user_directories = [config_dir] if config_dir else []
    graph_has_preset = _has_preset(settings.get("preset", "default"), "graph", user_directories)
    return [*other_overrides, f"model={select_model(shape, handles, settings, graph_has_preset)}"]


def _find_changed_settings(document: Mapping[str, Any]) -> dict[str, str]:
    """Return the values of a deform job's `document` that differ from the defaults, by dotted key."""
    defaults = dict(flatten_config(serialize_config(DeformConfig())))
    changed = {key: str(value) for key, value in flatten_config(document) if value != defaults.get(key)}
    return changed | {"preset": document["preset_name"]}


def convert_config(
    config: DictConfig,
    hydra_config: HydraConf,
    config_dir: Path | None = None,
    config_name: str = "train",
    shape: Any = None,
    handles: Any = None,
) -> Config:
    """Convert a `config` that Hydra has composed into a typed config.

    If its model is `auto`, `config` only provides the inputs and settings from which the model is selected,
    and the config of that model is composed.

    Args:
        config: The composed config.
        hydra_config: Its `hydra` section.
        config_dir, config_name: The arguments of `compose_config` that produced `config`.
        shape, handles: Inputs that replace those of `config` when the model is selected.

    Returns:
        The typed config. Invalid settings are collected in its `errors`: see `Config.raise_if_invalid`.
    """
    choices = hydra_config.runtime.choices
    overrides = list(hydra_config.overrides.task)
    document = _resolve_document(config, choices)
    if document["tasks"] and document["task"]:
        shape_path, handles_path = find_task_files(
            Path(str(document["tasks"])), str(document["task"]), document["task_shapes"]
        )
        document["shape"] = str(shape_path)
        document["handles"] = str(handles_path)
    if choices["model"] == "auto":
        shape = str(document["shape"]) if shape is None else shape
        handles = handles or document["handles"]
        file_settings = _find_changed_settings(document)
        overrides = _replace_auto_model(overrides, shape, handles, config_dir, file_settings)
        return build_config(overrides, shape, config_dir, config_name)

    typed_config = _parse_document(document, [get_override_key(override) for override in overrides])
    sources = hydra_config.runtime.config_sources
    user_directories = [Path(source.path) for source in sources if source.schema == "file"]
    if not _has_preset(choices["preset"], choices["model"], user_directories):
        message = f"There is no preset={choices['preset']} for model={choices['model']}. Remove the preset."
        typed_config.errors.append(InputError(message))
    return typed_config


def build_config(
    overrides: Sequence[str],
    shape: Any = None,
    config_dir: Path | None = None,
    config_name: str = "train",
    handles: Any = None,
) -> Config:
    """Compose and convert a config. See `compose_config` and `convert_config` for the arguments.

    Given a `shape`, `model=auto` is resolved beforehand, so that Hydra composes only once. That is not
    possible with an experiment or another primary config, whose files may affect the selection.
    """
    has_custom_files = config_name != "train" or "experiment" in map(get_override_key, overrides)
    if shape is not None and _get_model_name(overrides) == "auto" and not has_custom_files:
        overrides = _replace_auto_model(overrides, shape, handles, config_dir)
    config = compose_config(overrides, config_dir, config_name)
    return convert_config(config, config.hydra, config_dir, config_name, shape, handles)


def _read_builtin_options(group: str) -> dict[str, dict[str, Any]]:
    """Return the content of each of iarap's files in a config `group`, by option name."""
    return {
        Path(file.name).stem: yaml.safe_load(file.read_text()) or {}
        for file in files("iarap.conf").joinpath(group).iterdir()
        if file.name.endswith(".yaml")
    }


def _identify_logger(stored: dict[str, Any]) -> str:
    """Return the option of the `logger` group that a `stored` config used.

    TensorBoard is only recognized with the keys of the built-in file, because other keys can run other code.
    """
    logger = stored.get("logger")
    tensorboard = _read_builtin_options("logger")["tensorboard"]
    if (
        isinstance(logger, dict)
        and logger.get("_target_") == tensorboard["_target_"]
        and logger.keys() <= tensorboard.keys()
    ):
        return "tensorboard"
    return "wandb" if logger else "csv"


def _has_external_target(stored: dict[str, Any]) -> bool:
    """Return whether a `stored` config has a `_target_` other than the built-in loggers and callbacks."""
    builtin_callback_targets = [
        callback["_target_"]
        for option in _read_builtin_options("callbacks").values()
        for callback in option.values()
    ]
    builtin_count = 0
    if isinstance(stored.get("callbacks"), dict):
        for callback in stored["callbacks"].values():
            if isinstance(callback, dict) and callback.get("_target_") in builtin_callback_targets:
                builtin_count += 1
    if _identify_logger(stored) == "tensorboard":
        builtin_count += 1
    total_count = json.dumps(stored, default=str).count('"_target_"')
    return total_count > builtin_count


def _merge_nested_dicts(defaults: Any, values: Any) -> Any:
    """Return `values`, with the keys that its nested dicts lack taken from `defaults`."""
    if not (isinstance(defaults, dict) and isinstance(values, dict)):
        return values
    return defaults | {key: _merge_nested_dicts(defaults.get(key), value) for key, value in values.items()}


def restore_config(stored: dict[str, Any], path: Path, with_preset: bool = False) -> Config:
    """Return the typed config of a stored run, with the current defaults for the settings that it lacks.

    Args:
        stored: The content of the run's config file.
        path: The path of that file, for error messages.
        with_preset: Whether the defaults are those of the stored preset, instead of `preset=default`.

    Raises:
        InputError: If `stored` names a model, a preset or a `_target_` that is not built in.
    """
    model_name = stored.get("model", {}).get("name")
    preset_name = stored.get("preset_name") if with_preset else "default"
    is_builtin = str(model_name) in _read_builtin_options("model") and preset_name in PRESET_NAMES
    if not is_builtin or _has_external_target(stored):
        raise InputError(
            f"{path}: names classes from outside iarap, and a stored config imports no code. "
            "Pass the settings that the run was started with."
        )
    overrides = [f"model={model_name}", f"preset={preset_name}", f"logger={_identify_logger(stored)}"]
    default_config = compose_config(overrides)
    defaults = _resolve_document(default_config, default_config.hydra.runtime.choices)
    defaults = _merge_nested_dicts(defaults, LEGACY_DEFAULTS.get(model_name, {}))
    return _parse_document(_merge_nested_dicts(defaults, stored), [])
