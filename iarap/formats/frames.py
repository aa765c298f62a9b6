"""Naming of the per-frame files of an animation, and removal of stale frames from a previous export."""

import re
from pathlib import Path

from iarap.formats.grids import is_grid_path
from iarap.formats.output_manifest import OutputManifest, format_truncated_list
from iarap.formats.weights import is_weights_path

PREVIEW_GIF_FILENAME = "preview.gif"

_FRAME_NAME_PATTERN = r"frame_\d{3}"
_GLTF_OR_BUFFER_SUFFIX_PATTERN = r"(\.gltf|(\.\d+)?(-\d+)?\.bin)"


def build_frame_paths(directory: Path, suffix: str, count: int) -> list[Path]:
    """Return the paths in `directory` of `count` frames with the file suffix `suffix`."""
    return [directory / f"frame_{index:03d}{suffix}" for index in range(count)]


def get_frame_directory_and_suffix(output_path: Path) -> tuple[Path, str]:
    """Return the directory and file suffix of the animation frames for `output_path`.

    If `output_path` is a field file, the suffix is `.ply`.
    """
    is_field_output = is_weights_path(output_path) or is_grid_path(output_path)
    suffix = ".ply" if is_field_output else output_path.suffix
    return output_path.with_suffix(".frames"), suffix


def find_existing_frames(directory: Path, suffix: str) -> list[Path]:
    """Return the frame files with `suffix` in `directory`, including the buffer files of `.gltf` frames."""
    suffix_pattern = _GLTF_OR_BUFFER_SUFFIX_PATTERN if suffix.lower() == ".gltf" else re.escape(suffix)
    pattern = re.compile(_FRAME_NAME_PATTERN + suffix_pattern, re.IGNORECASE)
    return [path for path in directory.glob("frame_*") if pattern.fullmatch(path.name)]


def _get_frame_name(path: Path) -> str:
    return path.name[: len("frame_000")]


def remove_stale_frames(manifest: OutputManifest, suffix: str) -> list[str]:
    """Delete the frame files with `suffix` that `manifest` records as written by iarap and unmodified.

    Frames that are unrecorded or modified are preserved, together with their buffer files.

    Returns:
        One note that lists the unrecorded or modified files, or an empty list if there are none.
    """
    existing_paths = sorted(find_existing_frames(manifest.directory, suffix))
    user_paths = [path for path in existing_paths if not manifest.is_replaceable(path)]
    user_frames = {_get_frame_name(path) for path in user_paths if path.suffix.lower() == suffix.lower()}
    for path in existing_paths:
        if path not in user_paths and _get_frame_name(path) not in user_frames:
            path.unlink()
    if not user_paths:
        return []
    names = format_truncated_list([path.name for path in user_paths])
    return [f"{manifest.directory} also contains {names}, which this animation does not use."]
