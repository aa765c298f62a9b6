"""The manifest of the automatically named files that iarap wrote to a directory and may overwrite."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from iarap.errors import InputError
from iarap.formats.documents import read_document, write_json

MANIFEST_FILENAME = ".iarap-written.json"

_MAX_LISTED_NAMES = 3


def _compute_digest(path: Path) -> str | None:
    """Return the SHA-256 digest of `path`, or None if it is not a readable regular file."""
    if path.is_symlink() or not path.is_file() or not os.access(path, os.R_OK):
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def format_truncated_list(names: list[str]) -> str:
    """Join the first three of `names` with commas, and append the number of omitted ones."""
    listed_names = ", ".join(names[:_MAX_LISTED_NAMES])
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{listed_names} and {omitted_count} more" if omitted_count > 0 else listed_names


def is_path_in_use(path: Path) -> bool:
    """Return whether `path` is a file, or a directory with any entry that is not hidden."""
    if not path.is_dir():
        return path.exists()
    return any(not entry.name.startswith(".") for entry in path.iterdir())


class OutputManifest:
    """The digests of the files that iarap wrote to `directory`, stored there in a hidden file.

    A file that is not recorded, or whose digest has changed, must not be overwritten or deleted.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        try:
            digests = read_document(directory / MANIFEST_FILENAME, resolve_scalars=True)
        except InputError:  # A missing or corrupt manifest counts as empty.
            digests = None
        self.digests = digests if isinstance(digests, dict) else {}

    def is_replaceable(self, path: Path) -> bool:
        """Return whether `path` does not exist, or matches its recorded digest."""
        if not os.path.lexists(path):
            return True
        recorded_digest = self.digests.get(path.name)
        return recorded_digest is not None and recorded_digest == _compute_digest(path)

    def check_paths_replaceable(self, paths: Iterable[Path]) -> None:
        """Raise `InputError` if any of `paths` exists and does not match its recorded digest."""
        conflicting_names = [path.name for path in paths if not self.is_replaceable(path)]
        if conflicting_names:
            raise InputError(
                f"{self.directory}: {format_truncated_list(conflicting_names)} would be lost. "
                "iarap overwrites only unmodified files that it has a record of writing. "
                "Move or delete the conflicting files, or choose another output path."
            )

    def record_digests(self, paths: Iterable[Path]) -> None:
        """Record the digests of the `paths` whose parent is `directory`, and save the manifest."""
        self.digests |= {path.name: _compute_digest(path) for path in paths if path.parent == self.directory}
        write_json(self.directory / MANIFEST_FILENAME, self.digests)
