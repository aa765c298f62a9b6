"""Writing an output file together with its sidecar files: material libraries, textures and buffers."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PureWindowsPath

from iarap.formats.atomic import read_bytes, write_bytes, write_file_atomically
from iarap.formats.errors import MAX_FILE_BYTES
from iarap.formats.text.edits import ByteChunk

_IMAGE_FORMATS = (
    "png jpg jpeg webp avif ktx ktx2 basis dds tga bmp tif tiff gif exr hdr psd ppm pgm pfm rgb tx"
)
COPYABLE_SUFFIXES = {f".{name}" for name in ["mtl", *_IMAGE_FORMATS.split()]}


@dataclass(frozen=True)
class WriteResult:
    """The result of writing an output.

    Attributes:
        paths: Every file that was written, with the main file first.
        notes: Messages for the user about those files.
    """

    paths: list[Path]
    notes: list[str]


def resolve_file_reference(name: str, directory: Path) -> Path | None:
    """Return the real path of the file that `name` refers to, relative to `directory`.

    The result is None if there is no such file, or if `name` is a URL or a UNC network path.
    """
    name = name.replace("\\", "/")
    if "://" in name or name.startswith("//") or "\0" in name:
        return None
    try:
        real_path = os.path.realpath(directory / name)
    except UnicodeEncodeError:  # `name` has an unpaired surrogate, which JSON allows.
        return None
    return Path(real_path) if os.path.isfile(real_path) else None  # noqa: PTH113 (never raises)


def _strip_parent_components(relative_path: Path) -> Path:
    """Remove every `..` from `relative_path`: `../textures/a.png` becomes `textures/a.png`."""
    return Path(*(part for part in relative_path.parts if part != ".."))


def _has_content(path: Path, content: bytes) -> bool:
    return (
        path.is_file() and path.stat().st_size == len(content) and read_bytes(path, MAX_FILE_BYTES) == content
    )


def _format_reference(path: Path, directory: Path) -> str:
    """Return `path` in POSIX form: relative to `directory`, or absolute if it is on another drive."""
    if path.drive != directory.drive:
        return path.as_posix()
    return Path(os.path.relpath(path, directory)).as_posix()


class OutputWriter:
    """Collects sidecar files and notes while a format encodes the main file, and then writes all files.

    Args:
        path: The main output file.
        source: The input file, whose directory is the base of its references. The default is `path`.
        copy_external_files: Whether to also copy materials and images from outside that directory.
    """

    def __init__(self, path: Path, source: Path | None = None, copy_external_files: bool = False) -> None:
        self.path = path
        self.copy_external_files = copy_external_files
        self.output_directory = path.parent.resolve()
        self.source_directory = (source or path).parent.resolve()
        self.notes: list[str] = []
        self._omitted_features: list[str] = []
        self._sidecar_files: dict[Path, bytes] = {}

    def record_data_loss(self, feature: str, is_present: bool = True) -> None:
        """Record that the output omits the input's `feature`, if `is_present` is true."""
        if is_present:
            self._omitted_features.append(feature)

    def add_sidecar_file(self, name: str, content: bytes) -> str:
        """Queue `content` for writing at `name`, a path relative to the output directory.

        Returns:
            The relative path that is used. It has a numeric suffix if a different file is named `name`.
        """
        preferred_path = Path(name)
        parents = [self.output_directory / parent for parent in preferred_path.parents]
        if any(os.path.lexists(parent) and not parent.is_dir() for parent in parents):
            preferred_path = Path(preferred_path.name)
        relative_path = preferred_path
        numbers = count(2)
        while not self._reserve_path(self.output_directory / relative_path, content):
            relative_path = preferred_path.with_stem(f"{preferred_path.stem}-{next(numbers)}")
        if relative_path != Path(name):
            self.notes.append(f"{name} is saved as {relative_path}, because a different file has that name.")
        return relative_path.as_posix()

    def _reserve_path(self, path: Path, content: bytes) -> bool:
        """Queue `content` for `path` if `path` is unused. Return whether `path` will contain `content`."""
        if os.path.lexists(path):
            return _has_content(path, content)
        return self._sidecar_files.setdefault(path, content) == content

    def _is_allowed_location(self, file: Path) -> bool:
        return self.copy_external_files or file.is_relative_to(self.source_directory)

    def is_copyable(self, file: Path) -> bool:
        """Return whether `file`, a real path, is a material library or image that may be copied."""
        return self._is_allowed_location(file) and file.suffix.lower() in COPYABLE_SUFFIXES

    def copy_referenced_file(
        self, name: str, rewrite: Callable[[bytes, Path], bytes] | None = None, base_directory: Path = Path()
    ) -> str:
        """Queue a copy of the file that the input references as `name`, for the output to reference.

        If the file is missing or not copyable, a message is appended to `notes` instead.

        Args:
            name: The reference, as written in the input file.
            rewrite: For a file that contains further references, a function that returns the content to
                write, given the original content and the `base_directory` of those references.
            base_directory: The directory of the referring file, relative to the source directory.

        Returns:
            The reference to write in the output.
        """
        if self.output_directory == self.source_directory:
            return name
        file = resolve_file_reference(name, self.source_directory / base_directory)
        if file is None:
            self.notes.append(f"{name} was not copied: there is no such file relative to the model.")
            return name
        if not self.is_copyable(file) or not os.access(file, os.R_OK):
            return self._build_original_reference(name, file, base_directory)

        relative_path = Path(os.path.normpath(base_directory / name.replace("\\", "/")))
        is_local_reference = not PureWindowsPath(name).root and ".." not in relative_path.parts
        if not is_local_reference:
            relative_path = Path(os.path.relpath(file, self.source_directory))
        if ".." in relative_path.parts:
            self.notes.append(f"{name} is outside the model's directory, and was copied.")
        content = read_bytes(file, MAX_FILE_BYTES)
        if rewrite:
            content = rewrite(content, relative_path.parent)
        copy_name = self.add_sidecar_file(_strip_parent_components(relative_path).as_posix(), content)
        if is_local_reference and Path(copy_name) == relative_path:
            return name
        referring_directory = self.output_directory / _strip_parent_components(base_directory)
        return _format_reference(self.output_directory / copy_name, referring_directory)

    def _build_original_reference(self, name: str, file: Path, base_directory: Path) -> str:
        """Return a reference from the output to `file`, which the input references as `name`.

        A message that `file` was not copied is appended to `notes`.
        """
        if self._is_allowed_location(file):
            cause = "is not a readable material library or image"
        else:
            cause = "is outside the model's directory"
        self.notes.append(f"{name} was not copied, because it {cause}. The output refers to the original.")
        if PureWindowsPath(name).root or self.copy_external_files:
            return name
        original_path = os.path.normpath(self.source_directory / base_directory / name.replace("\\", "/"))
        return _format_reference(Path(original_path), self.output_directory / base_directory)

    def write_files(self, content: Iterable[ByteChunk]) -> WriteResult:
        """Write the queued sidecar files, and then atomically replace the main file with `content`.

        Sidecar files never overwrite existing files, and are deleted if any write fails.
        """
        sidecar_paths: list[Path] = []
        try:
            with write_file_atomically(self.path) as temporary_path:
                with temporary_path.open("wb") as file:
                    for chunk in content:
                        file.write(chunk)  # type: ignore[arg-type, unused-ignore]
                for path, sidecar_content in self._sidecar_files.items():
                    write_bytes(path, sidecar_content)
                    sidecar_paths.append(self.path.parent / path.relative_to(self.output_directory))
        except BaseException:
            for path in sidecar_paths:
                path.unlink(missing_ok=True)
            raise
        if self._omitted_features:
            features = ", ".join(dict.fromkeys(self._omitted_features))
            self.notes.append(f"Omitted from {self.path.name}: {features}.")
        return WriteResult([self.path, *sidecar_paths], list(dict.fromkeys(self.notes)))
