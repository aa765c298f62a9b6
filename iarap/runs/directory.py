"""The run directory, which holds all files of one job and references no file outside itself."""

import csv
import io
import os
import shutil
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from iarap.config.identity import (
    RESUMABLE_KEYS,
    find_differing_keys,
    is_key_listed,
    select_identifying_settings,
)
from iarap.errors import InputError, build_write_error
from iarap.formats.atomic import check_path_writable, read_bytes, write_bytes
from iarap.formats.documents import read_document, write_json
from iarap.formats.output_manifest import is_path_in_use
from iarap.formats.weights import FIELD_FILE, MAP_FILE
from iarap.runs.provenance import UNKNOWN_VERSION, CodeVersion, list_package_changes, list_source_changes
from iarap.runtime.resources import classify_error

FORMAT_VERSION = 2  # of config.yaml
LOCK_FILENAME = ".lock"
MAX_HISTORY_BYTES = 1 << 30


class RunLockedError(InputError):
    """Another job has locked the run directory."""


def iterate_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield `path`, and then `path` with the suffixes -2, -3, ... without end."""
    yield path
    for number in count(2):
        yield Path(f"{path}-{number}")


def _convert_items_to_strings(mapping: dict[Any, Any]) -> dict[str, str]:
    return {str(key): str(value) for key, value in mapping.items()}


def _parse_history_row(row: dict[str, str]) -> dict[str, float]:
    values = {column: float(text) for column, text in row.items() if text}
    values["step"] = int(row["step"])
    return values


class RunDirectory:
    """The files of a run at `path`. metrics.json is written last, so a run that has it is finished."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_path = path / "config.yaml"
        self.checkpoint_path = path / "checkpoint.ckpt"
        self.history_path = path / "history.csv"
        self.map_path = path / MAP_FILE
        self.field_path = path / FIELD_FILE
        self.preview_path = path / "preview.npz"
        self.image_path = path / "picture.png"
        self.metrics_path = path / "metrics.json"
        self.failure_path = path / "failure.json"

    @classmethod
    @contextmanager
    def allocate_directory(cls, stem: Path, resume: bool) -> Iterator[RunDirectory]:
        """Yield the first new directory among STEM.run, STEM.run-2, ... or, to `resume`, the last used one.

        A new directory is created immediately, so that no other process allocates it too. It is removed on
        exit if it is still empty, together with the parents that were created for it.
        """
        candidates = map(cls, iterate_numbered_paths(Path(f"{stem}.run")))
        run = next(candidates)
        last_used = None
        while os.path.lexists(run.path):
            if run.is_in_use:
                last_used = run
            run = next(candidates)
        if resume and last_used:
            yield last_used
            return

        check_path_writable(run.config_path)
        missing_parents = [parent for parent in stem.parents if not os.path.lexists(parent)]
        while True:
            try:
                run.path.mkdir(parents=True)
                break
            except FileExistsError:  # Another process created it first.
                run = next(candidates)
        try:
            yield run
        finally:
            with suppress(OSError):  # `rmdir` fails on a directory that is not empty.
                for directory in (run.path, *missing_parents):
                    directory.rmdir()

    @property
    def is_in_use(self) -> bool:
        return is_path_in_use(self.path)

    def _read_config_file(self) -> dict[str, Any]:
        """Return the content of config.yaml, including `format_version` and `versions`."""
        document = read_document(self.config_path, resolve_scalars=True)
        if not isinstance(document, dict) or not isinstance(document.get("format_version"), int):
            raise InputError(
                f"{self.config_path}: is not the config of an iarap run: expected an integer format_version. "
                "Specify a run directory."
            )
        if document["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{self.config_path}: was written by a newer iarap: format_version is "
                f"{document['format_version']}, expected at most {FORMAT_VERSION}. Upgrade iarap to open it."
            )
        return document

    def _add_default_settings(self, config: dict[str, Any]) -> dict[str, Any]:
        from iarap.config.compose import restore_config
        from iarap.config.parsing import serialize_config

        return serialize_config(restore_config(config, self.config_path, with_preset=True))

    def _migrate_version_1(self, config: dict[str, Any]) -> dict[str, Any]:
        """Remove from `config` the two keys that only format version 1 has, and add its missing settings."""
        config.get("loss", {}).pop("graph", None)
        config.get("logger", {}).pop("name", None)
        return self._add_default_settings(config)

    def read_config(self) -> dict[str, Any]:
        """Return the stored settings, migrated to the current format version."""
        config = self._read_config_file()
        config.pop("versions", None)
        format_version = config.pop("format_version")
        return config if format_version == FORMAT_VERSION else self._migrate_version_1(config)

    def read_versions(self) -> list[CodeVersion]:
        """Return the code version that started the run, followed by any others that resumed it."""
        try:
            versions = [
                CodeVersion(
                    _convert_items_to_strings(entry["source"]), _convert_items_to_strings(entry["packages"])
                )
                for entry in self._read_config_file().get("versions", ())
            ]
        except TypeError, KeyError, AttributeError:
            raise InputError(
                f"{self.config_path}: invalid 'versions': expected a list of entries with the mappings "
                "'source' and 'packages'. Delete that key, or restore it."
            ) from None
        return versions or [UNKNOWN_VERSION]

    def find_changed_keys(self, config: dict[str, Any]) -> list[str]:
        """Return the identifying keys in which this run differs from `config`.

        A setting that the stored config lacks is compared by its default.
        """
        stored = self.read_config()
        missing_keys = select_identifying_settings(config).keys() - select_identifying_settings(stored).keys()
        if missing_keys:
            with suppress(InputError):  # A stored config imports no external class to read its defaults.
                stored = self._add_default_settings(stored)
        return find_differing_keys(stored, config)

    def write_config(self, config: dict[str, Any], versions: Sequence[CodeVersion]) -> None:
        """Write the serialized `config` and the code `versions` to config.yaml."""
        # The dicts are copied, because YAML would write an alias for a repeated object.
        entries = [
            {"source": dict(version.source), "packages": dict(version.packages)} for version in versions
        ]
        document = {"format_version": FORMAT_VERSION, **config, "versions": entries}
        write_bytes(self.config_path, yaml.safe_dump(document, sort_keys=False, allow_unicode=True).encode())

    def check_availability(self, resume: bool) -> None:
        """Raise InputError unless the directory is writable, and is either unused or a run to `resume`."""
        is_run = self.config_path.exists()
        if self.is_in_use and not (resume and is_run):
            remedy = (
                "Choose another directory, or resume it." if is_run else "Choose a new or empty directory."
            )
            raise InputError(f"{self.path}: is in use, and a run never overwrites it. {remedy}")
        check_path_writable(self.config_path)

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        """Create and lock the directory, or raise RunLockedError if another job has locked it.

        The lock is released when its process ends, so a killed run can be resumed.
        """
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                with suppress(NotImplementedError):  # Some network file systems have no locks.
                    stack.enter_context(FileLock(self.path / LOCK_FILENAME, timeout=0))
            except Timeout:
                raise RunLockedError(
                    f"{self.path}: is in use by a job that is running. "
                    "Wait for it to finish, or choose another directory."
                ) from None
            except OSError as error:
                raise build_write_error(self.path, error) from error
            yield

    def _check_resumable(self, config: dict[str, Any]) -> None:
        """Raise InputError if the run was started with other settings or inputs than those of `config`."""
        changed_keys = [
            key for key in self.find_changed_keys(config) if not is_key_listed(key, RESUMABLE_KEYS)
        ]
        if changed_keys:
            raise InputError(
                f"{self.path}: was started with other {', '.join(changed_keys)}. "
                "Resume it with the original values, or choose a new run directory."
            )

    def _back_up_files(self) -> Path:
        """Copy the run's files into a new subdirectory, which is a run directory too, and return its path."""
        candidates = (self.path / f"earlier-{number}" for number in count(1))
        backup_directory = next(path for path in candidates if not os.path.lexists(path))
        try:
            paths = [path for path in self.path.iterdir() if path.is_file() and path.name != LOCK_FILENAME]
            backup_directory.mkdir()
            for path in paths:
                shutil.copy2(path, backup_directory)
        except OSError as error:
            raise build_write_error(backup_directory, error) from error
        return backup_directory

    def record_start(self, config: dict[str, Any], version: CodeVersion) -> list[str]:
        """Store the serialized `config` and the code `version`, and return notes on any change of code.

        An existing run must have the same settings and inputs. If it is finished and the code has changed,
        its files are backed up first.
        """
        versions = [version]
        notes = []
        if self.config_path.exists():
            self._check_resumable(config)
            versions = self.read_versions()
            is_new_version = versions[-1] != version
            if is_new_version:
                versions.append(version)
            changes = list_source_changes(versions) + list_package_changes(versions)
            if changes and UNKNOWN_VERSION in versions:
                notes.append(
                    "The run was started by an iarap that recorded no version, so the code may have changed."
                )
            elif changes:
                notes.append(f"The run was started and resumed with different code: {', '.join(changes)}.")
            if is_new_version and self.metrics_path.exists():
                backup_directory = self._back_up_files()
                notes.append(f"Its earlier results were copied to {backup_directory.name}.")
        self.write_config(config, versions)
        self.failure_path.unlink(missing_ok=True)
        return notes

    def write_failure(self, error: Exception) -> None:
        """Write `error` to failure.json, with a traceback unless `classify_error` recognizes it."""
        record: dict[str, str | None]
        if known_error := classify_error(error):
            record = {"error": str(known_error), "traceback": None}
        else:
            formatted_traceback = "".join(traceback.format_exception(error))
            record = {"error": f"{type(error).__name__}: {error}", "traceback": formatted_traceback}
        with suppress(InputError):  # If the disk is full, the original error is the one to report.
            write_json(self.failure_path, record)

    def read_history(self) -> list[dict[str, float]]:
        """Return the rows of history.csv without their empty cells. An unfinished run has no rows."""
        if not self.history_path.exists():
            return []
        data = read_bytes(self.history_path, MAX_HISTORY_BYTES)
        try:
            return [_parse_history_row(row) for row in csv.DictReader(data.decode("utf-8-sig").splitlines())]
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(
                f"{self.history_path}: invalid history CSV: expected numbers and an integer 'step' column "
                f"({error}). Delete the file, or restore it."
            ) from None

    def write_history(self, rows: list[dict[str, float]]) -> None:
        """Write `rows` to history.csv, with `step` first and the other columns in order of appearance."""
        columns = dict.fromkeys(["step", *(column for row in rows for column in row)])
        buffer = io.StringIO()
        writer = csv.DictWriter(buffer, list(columns))
        writer.writeheader()
        writer.writerows(rows)
        write_bytes(self.history_path, buffer.getvalue().encode())
