"""Identifying the code that computed a result.

The source files are hashed, because a version number does not change when a checkout is edited.
"""

import hashlib
import json
import platform
import re
import site
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import metadata
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from iarap.config.identity import select_identifying_settings

TRACKED_PACKAGES = ("iarap", "torch", "lightning", "numpy", "scipy", "libigl", "scikit-image")
# No job's result depends on these, so a new plot or experiment does not invalidate finished jobs.
DIGEST_EXCLUDED_PREFIXES = (
    "iarap/editor/",
    "iarap/evaluation/",
    "iarap/conf/experiment/",
    "iarap/conf/sweep/",
)
SOURCE_DIGEST_LENGTH = 8  # in hexadecimal digits


class CodeVersion(NamedTuple):
    """The version of the code that ran a job.

    Attributes:
        source: The source digests of iarap and of the user's modules, by module name.
        packages: The version numbers of Python and of `TRACKED_PACKAGES`, by name.
    """

    source: dict[str, str]
    packages: dict[str, str]


UNKNOWN_VERSION = CodeVersion({"iarap": "unknown"}, {})  # the version of a run that recorded none


def _hash_files(paths_by_name: Mapping[str, Path]) -> str:
    """Return a digest of the names and contents in `paths_by_name`, ignoring locations and line endings."""
    digest = hashlib.sha256()
    for name in sorted(paths_by_name):
        content = paths_by_name[name].read_bytes().replace(b"\r\n", b"\n")
        digest.update(b"%s\0%s\0" % (name.encode(), content))
    return digest.hexdigest()[:SOURCE_DIGEST_LENGTH]


def _find_files(directory: Path, prefix: str, pattern: str) -> dict[str, Path]:
    """Return the non-hidden files under `directory` that match `pattern`, by PREFIX/RELATIVE_PATH."""
    paths_by_name = {}
    for path in directory.rglob(pattern):
        name = f"{prefix}/{path.relative_to(directory).as_posix()}"
        if path.is_file() and "/." not in name:
            paths_by_name[name] = path
    return paths_by_name


@cache
def compute_source_digest() -> str:
    """Return the digest of iarap's source, which is the same for a checkout and the wheel built from it."""
    config_directory = Path(str(files("iarap.conf")))
    paths_by_name = _find_files(Path(__file__).parents[1], "iarap", "*.py")
    paths_by_name |= _find_files(config_directory.with_name("datamodules"), "iarap/datamodules", "*.py")
    paths_by_name |= _find_files(config_directory, "iarap/conf", "*.py")
    paths_by_name |= _find_files(config_directory, "iarap/conf", "*.yaml")
    return _hash_files(
        {name: path for name, path in paths_by_name.items() if not name.startswith(DIGEST_EXCLUDED_PREFIXES)}
    )


def _find_module_files(module_name: str) -> dict[str, Path]:
    """Return the source files of the top-level module or package `module_name`, without importing it."""
    if module_name in TRACKED_PACKAGES or module_name in sys.stdlib_module_names:
        return {}
    if module := sys.modules.get(module_name):
        package_directories = vars(module).get("__path__")
        filename = vars(module).get("__file__")
    elif spec := find_spec(module_name):
        package_directories = spec.submodule_search_locations
        filename = spec.origin
    else:
        return {}

    if package_directories:
        paths_by_name: dict[str, Path] = {}
        for package_directory in package_directories:
            paths_by_name |= _find_files(Path(package_directory), module_name, "*.py")
        return paths_by_name
    if not (filename and Path(filename).is_file()):
        return {}
    directory = Path(filename).parent
    if str(directory) in (*site.getsitepackages(), site.getusersitepackages()):
        return {module_name: Path(filename)}
    # A module that is not installed may import the other scripts in its directory.
    return {path.name: path for path in directory.glob("*.py")}


@cache
def _compute_module_digest(module_name: str) -> str | None:
    """Return the source digest of the top-level `module_name`. It is cached, as Python imports it once."""
    paths_by_name = _find_module_files(module_name)
    return _hash_files(paths_by_name) if paths_by_name else None


@cache
def _read_package_versions() -> dict[str, str]:
    versions = {}
    for name in TRACKED_PACKAGES:
        distribution = next(iter(metadata.distributions(name=name)), None)
        if distribution:
            versions[name] = distribution.version
    versions["python"] = platform.python_version()
    return versions


def compute_code_version(config: Mapping[str, Any]) -> CodeVersion:
    """Return the version of the code with which this process runs the job of the serialized `config`."""
    source = {"iarap": compute_source_digest()}
    settings_json = json.dumps(select_identifying_settings(config))
    for module_name in re.findall(r'_target_": "(\w+)', settings_json):
        if digest := _compute_module_digest(module_name):
            source[module_name] = digest
    return CodeVersion(dict(sorted(source.items())), dict(_read_package_versions()))


def _list_changed_values(mappings: Iterable[Mapping[str, str]]) -> list[str]:
    """Return `NAME (VALUE, VALUE, ...)` for each name that has several values in `mappings`."""
    values_by_name: dict[str, list[str]] = {}
    for mapping in mappings:
        for name, value in mapping.items():
            values = values_by_name.setdefault(name, [])
            if value not in values:
                values.append(value)
    return [f"{name} ({', '.join(values)})" for name, values in values_by_name.items() if len(values) > 1]


def list_source_changes(versions: Iterable[CodeVersion]) -> list[str]:
    """Describe each module whose digest differs among `versions`, as in `iarap (3fa2c1d9, 0b17e4aa)`.

    A module that is absent from some of the `versions` does not count as changed.
    """
    return _list_changed_values(version.source for version in versions)


def list_package_changes(versions: Iterable[CodeVersion]) -> list[str]:
    """Describe each package whose version differs among `versions`, as in `torch (2.11.0, 2.13.0)`."""
    return _list_changed_values(version.packages for version in versions)
