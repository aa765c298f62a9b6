"""Conversion between a typed config and a document, which is a nested dict of JSON values."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass, replace
from difflib import get_close_matches
from inspect import Parameter
from pydoc import ErrorDuringImport, locate
from typing import Any

from iarap.config.schema import (
    JOB_CONFIG_CLASSES,
    Component,
    Config,
    DeformConfig,
    OptimizerSettings,
    is_component,
)
from iarap.errors import InputError
from iarap.geometry.patches.disks import DiskSettings
from iarap.models.serialization import Storable, serialize_module
from iarap.settings import Setting, check_settings, get_parameters, get_settings
from iarap.training.settings import TrainerSettings

MIN_SUGGESTION_SIMILARITY = 0.8  # the difflib ratio at which a known key is suggested for an unknown one


def build_unknown_setting_error(key: str, known_keys: list[str], model_name: str) -> InputError:
    """Return the error for an unknown `key`, which suggests the most similar of `known_keys`."""
    suggestions = get_close_matches(key, known_keys, n=1, cutoff=MIN_SUGGESTION_SIMILARITY)
    if suggestions:
        remedy = f"Did you mean {suggestions[0]!r}?"
    else:
        remedy = f"`iarap train --help model={model_name}` lists its settings."
    return InputError(f"There is no setting {key!r} for model={model_name}. {remedy}")


def _is_section(value: Any) -> bool:
    return is_dataclass(value) or isinstance(value, dict)


class _ConfigParser:
    """A parser that collects errors instead of raising them, so that a sweep can record an invalid job.

    In every method, `values` are the keys of one section of the document, and `prefix` is the dotted path of
    that section, such as "fit.model.".
    """

    def __init__(self, model_name: str) -> None:
        self.model_name = model_name
        self.errors: list[InputError] = []

    def parse_arguments(self, target: Any, values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        """Validate `values`, and return those that the class or function `target` accepts."""
        settings = get_settings(target) if target else {}
        parameters = get_parameters(target) if target else []
        accepts_any_keyword = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)
        arguments = {}
        for name, value in values.items():
            if name not in settings and not accepts_any_keyword:
                known_keys = [prefix + key for key in settings]
                self.errors.append(build_unknown_setting_error(prefix + name, known_keys, self.model_name))
                continue
            # Hydra parses a value such as the 2024 in `name=2024` as a number.
            expects_string = name in settings and settings[name].value_type in (str, str | None)
            arguments[name] = str(value) if expects_string and type(value) in (int, float) else value
        try:
            check_settings(target or object, arguments, prefix)
        except InputError as error:
            self.errors.append(error)
        return arguments

    def _import_target(self, import_path: Any, default_target: Any, prefix: str) -> Any:
        """Return the class or function at the dotted `import_path`, or record an error."""
        target = default_target
        try:
            target = locate(str(import_path))
        except ErrorDuringImport as error:
            self.errors.append(InputError(f"The setting {prefix}_target_ cannot be imported: {error}."))
        if callable(target):
            return target
        message = (
            f"The setting {prefix}_target_ is {import_path!r}, but Python finds no class or function of that "
            "name. Install its package, or add its directory to PYTHONPATH."
        )
        self.errors.append(InputError(message))
        return None

    def _add_default_arguments(self, target: type, arguments: dict[str, Any], prefix: str) -> dict[str, Any]:
        """Return `arguments` with the serializable defaults of `target`, and record the missing settings."""
        defaults = {}
        for name, setting in get_settings(target).items():
            if name not in arguments and setting.default is Parameter.empty:
                self.errors.append(InputError(f"The setting {prefix}{name} is missing. Assign it a value."))
            if serialize_module([setting.default]):
                defaults[name] = setting.default
        return defaults | arguments

    def parse_component(
        self, default_target: Any, values: Mapping[str, Any], prefix: str, extra_keys: tuple[str, ...] = ()
    ) -> Component:
        """Parse the section `values`, which names a class or a function, into a Component.

        `default_target` applies if `values` has no `_target_`. `extra_keys` are not passed to the target.
        """
        import_path = values.get("_target_")
        target = self._import_target(import_path, default_target, prefix) if import_path else default_target
        settings = get_settings(target) if target else {}

        extra_values = {name: values[name] for name in extra_keys if name in values}
        is_external = bool(import_path) and not str(import_path).startswith("iarap.")
        if is_external:
            extra_values["_target_"] = import_path
        for name, value in values.items():
            is_custom_loss_term = prefix.endswith("loss.") and is_component(value) and name not in settings
            if is_custom_loss_term:
                extra_values[name] = self.parse_component(None, value, f"{prefix}{name}.", ("weight",))

        remaining = {name: value for name, value in values.items() if name not in (*extra_values, "_target_")}
        arguments = self.parse_arguments(target, remaining, prefix)
        if isinstance(target, type) and (issubclass(target, Storable) or not is_external):
            arguments = self._add_default_arguments(target, arguments, prefix)
        return Component(target, arguments, extra_values)

    def _parse_dataclass(self, default: Any, values: Mapping[str, Any], prefix: str) -> Any:
        """Return a copy of the dataclass instance `default` whose fields are overridden by `values`."""
        section_class: Any = type(default)
        settings = get_settings(section_class)
        unknown_values = {name: value for name, value in values.items() if name not in settings}
        fields: dict[str, Any] = {}
        if isinstance(default, OptimizerSettings) and "_target_" in unknown_values:
            fields["custom"] = self.parse_component(None, unknown_values, prefix)
            unknown_values = {}
        elif isinstance(default, TrainerSettings) and unknown_values:
            from lightning.pytorch import Trainer

            trainer_argument_names = [name for name in unknown_values if name in get_settings(Trainer)]
            fields["extra"] = {name: unknown_values.pop(name) for name in trainer_argument_names}

        subsection_names = [name for name in settings if _is_section(getattr(default, name))]
        for name in subsection_names:
            fields[name] = self.parse_section(
                getattr(default, name), values.get(name, {}), f"{prefix}{name}."
            )
        leaf_values = {
            name: value for name, value in values.items() if name in settings and name not in subsection_names
        }
        arguments = self.parse_arguments(section_class, leaf_values | unknown_values, prefix)
        return replace(default, **(arguments | fields))

    def parse_section(self, default: Any, values: Any, prefix: str) -> Any:
        """Parse the section `values`. `default` is a Component, a dict of them or another dataclass."""
        if values is None:
            return None
        if not isinstance(values, Mapping):
            message = f"The setting {prefix[:-1]} is a section, got {values!r}. Set {prefix}KEY=VALUE."
            self.errors.append(InputError(message))
            return default
        if isinstance(default, Component):
            extra_keys = ("name",) if prefix == "model." else ()
            return self.parse_component(default.target, values, prefix, extra_keys)
        if isinstance(default, dict):
            return {
                name: self.parse_section(Component(), component_values, f"{prefix}{name}.")
                for name, component_values in values.items()
                if component_values
            }
        return self._parse_dataclass(default, values, prefix)


def parse_config(document: Mapping[str, Any]) -> Config:
    """Return the typed config of `document`, with all defaults. Its `errors` list the invalid settings."""
    values = dict(document)
    config_class = JOB_CONFIG_CLASSES[values.pop("job")]
    preset_name = values.pop("preset_name", None)
    input_digest = values.pop("inputs", None)
    default: Any = config_class()
    if config_class is DeformConfig and values["optimizer"] is None:  # A solver samples no batches.
        default = replace(default, data=DiskSettings())
    parser = _ConfigParser(document["model"]["name"])
    config = parser.parse_section(default, values, "")
    return replace(config, errors=parser.errors, preset_name=preset_name, inputs=input_digest)


def iterate_settings(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, Setting | None]]:
    """Yield the dotted key, the value and the declaration, if any, of each leaf of a config or a `section`.

    A dataclass section that is None is skipped.
    """
    if isinstance(section, Component):
        settings = get_settings(section.target or object)
        values = section.extra_values | section.arguments
    elif isinstance(section, dict):
        settings = {}
        values = section
    else:
        settings = get_settings(section.__class__)
        values = {name: getattr(section, name) for name in settings} | getattr(section, "extra", {})
    for name, value in values.items():
        setting = settings.get(name)
        is_null_section = value is None and setting is not None and is_dataclass(setting.value_type)
        if _is_section(value):
            yield from iterate_settings(value, f"{prefix}{name}.")
        elif not is_null_section:
            yield prefix + name, value, setting
    if getattr(section, "custom", None):
        yield from iterate_settings(section.custom, prefix)


def serialize_config(config: Config) -> dict[str, Any]:
    """Return the document of `config`, as it is stored and logged."""
    document: dict[str, Any] = {"job": config.job, "preset_name": config.preset_name, "inputs": config.inputs}
    for key, value, _ in iterate_settings(config):
        *section_names, name = key.split(".")
        section = document
        for section_name in section_names:
            section = section.setdefault(section_name, {})
        section[name] = value
    return json.loads(json.dumps(document))  # This converts tuples to lists.
