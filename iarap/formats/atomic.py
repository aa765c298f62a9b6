"""Size-limited file reads and atomic file writes: a failed write leaves the existing file unchanged."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from iarap.errors import InputError, build_write_error

_TEMPORARY_PREFIX = ".partial-"


def _check_regular_file(path: Path) -> None:
    """Raise `InputError` if `path` is a directory, a device or a pipe."""
    if path.exists() and not path.is_file():
        file_type = "a directory" if path.is_dir() else "not a regular file"
        raise InputError(f"{path}: is {file_type}. Pass the path of a file.")


@contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success and is removed on failure.

    Symbolic links are followed, missing parent directories are created, and the permissions of an existing
    file are preserved.
    """
    target = Path(os.path.realpath(path))
    temporary_path = target.parent / f"{_TEMPORARY_PREFIX}{os.urandom(6).hex()}{path.suffix}"
    try:
        _check_regular_file(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
            if target.is_file():
                shutil.copymode(target, temporary_path)
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise build_write_error(path, error) from error


def write_bytes(path: Path, data: bytes) -> None:
    """Write `data` to `path` atomically."""
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


def _check_path_creatable(target: Path) -> None:
    """Raise `OSError` unless `target` can be created, by creating its name in a temporary directory."""
    existing_ancestor = next(parent for parent in target.parents if os.path.lexists(parent))
    with tempfile.TemporaryDirectory(prefix=_TEMPORARY_PREFIX, dir=existing_ancestor) as temporary_directory:
        test_path = Path(temporary_directory, target.relative_to(existing_ancestor))
        test_path.parent.mkdir(parents=True, exist_ok=True)
        test_path.touch()


def check_path_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Raise an error if `path` cannot be written or is the same file as one of `inputs`.

    The check removes every temporary file and directory that it creates.
    """
    try:
        target = Path(os.path.realpath(path))
        _check_regular_file(path)
        if target.exists():
            if any(source.exists() and target.samefile(source) for source in inputs):
                raise InputError(f"{path}: the output would overwrite an input. Choose another output path.")
            if not os.access(target, os.W_OK):
                raise PermissionError(errno.EACCES, "the file is read-only")
        _check_path_creatable(target)
    except OSError as error:
        raise build_write_error(path, error) from error


def read_bytes(path: Path, limit: int) -> bytes:
    """Return the content of the regular file at `path`, which may have at most `limit` bytes."""
    try:
        _check_regular_file(path)
        size = path.stat().st_size
        if size > limit:
            raise InputError(
                f"{path}: is too large ({size:,} bytes; the limit is {limit:,}). "
                "Check that it is the intended file, or reduce its size."
            )
        return path.read_bytes()
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file. Check the file name and the directory.") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check its permissions.") from error
