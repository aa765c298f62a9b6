"""The settings that identify a job, by which runs are resumed, reused in sweeps and compared."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

# The keys that name input files.
INPUT_KEYS = ("shape", "handles", "target", "landmarks")
# The keys that determine where and how a job runs, but not what it computes.
RUNTIME_KEYS = (
    "tasks",
    "task_shapes",
    "out",
    "clip",
    "run",
    "resume",
    "reuse",
    "name",
    "logger",
    "view",
    "trainer.gpu",
    "trainer.threads",
    "trainer.log_every",
    "trainer.checkpoint_seconds",
)
# The keys that may change when a run is resumed. The inputs' content is compared by its digest, `inputs`.
RESUMABLE_KEYS = (*INPUT_KEYS, "animation", "trainer.accelerator")


def flatten_config(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key, after `prefix`, and the value of each leaf of a nested `config`."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from flatten_config(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def is_key_listed(key: str, keys: tuple[str, ...]) -> bool:
    """Return whether `keys` contains the dotted `key` or its top-level section."""
    return key in keys or key.split(".")[0] in keys


def select_identifying_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of `config` that determine its result, by dotted key.

    An input path is reduced to its file name, so that moving the file does not change the job.
    """
    settings = {key: value for key, value in flatten_config(config) if not is_key_listed(key, RUNTIME_KEYS)}
    input_names = {key: Path(config[key]).name for key in INPUT_KEYS if config.get(key)}
    return settings | input_names


def find_differing_keys(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Return the dotted keys of the identifying settings that differ between `first` and `second`."""
    first_settings = select_identifying_settings(first)
    second_settings = select_identifying_settings(second)
    all_keys = first_settings | second_settings
    return [key for key in all_keys if first_settings.get(key) != second_settings.get(key)]
