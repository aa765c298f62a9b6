"""Export of the posed shape to the output path or, if that is missing or not writable, as a download."""

import io
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

from iarap.editor.messages import format_defect, format_error
from iarap.errors import InputError
from iarap.formats.grids import is_grid_path
from iarap.formats.shape_io import write_posed_shape
from iarap.formats.weights import is_weights_path
from iarap.jobs.deform_result import DeformationResult, check_posed_output


class StatusMessage(NamedTuple):
    """The outcome of the user's last action, as the page displays it."""

    text: str = ""
    is_success: bool = True


class Download(NamedTuple):
    """A file to send to the browser."""

    name: str
    content: bytes
    write_error: str = ""  # why the file was not written to its path, if it has one
    notes: str = ""
    is_success: bool = True

    @property
    def message(self) -> StatusMessage:
        """The message to display after the browser has received the file."""
        text = f"{self.write_error} Sent {self.name} to your browser's downloads. {self.notes}"
        return StatusMessage(text.strip(), self.is_success and not self.write_error)


def _bundle_files(paths: list[Path], directory: Path) -> tuple[str, bytes]:
    """Return the name and content of a single file, or of a ZIP archive of several `paths` in `directory`."""
    if len(paths) == 1:
        return paths[0].name, paths[0].read_bytes()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in paths:
            archive.write(path, path.resolve().relative_to(directory.resolve()))
    return f"{paths[0].stem}.zip", buffer.getvalue()


def _choose_download_name(result: DeformationResult, output_path: Path | None) -> str:
    """Return the name of `output_path` if its format can store `result`, and otherwise a default name."""
    if output_path:
        requires_field = is_weights_path(output_path) or is_grid_path(output_path)
        if not requires_field or result.field:
            return output_path.name
    shape = result.shape
    suffix = shape.file.path.suffix if shape.file else ".ply"
    return f"{Path(shape.name).stem}-posed{suffix}"


def export_posed_shape(
    result: DeformationResult, output_path: Path | None, input_paths: list[Path]
) -> StatusMessage | Download:
    """Write the posed shape of `result` to `output_path`, which must not be one of `input_paths`.

    Returns:
        A message if the file was written, and otherwise a download. Both include the warnings of
        `iarap deform`.
    """
    warnings = [format_defect(defect) for defect in result.defects]
    write_error = ""
    if output_path:
        try:
            check_posed_output(result.shape, result.map.invertible, output_path, input_paths)
            notes = result.save(output_path).notes
            return StatusMessage(" ".join([f"Wrote {output_path}.", *notes, *warnings]), not warnings)
        except InputError as error:
            write_error = format_error(error)

    file = result.shape.file
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, _choose_download_name(result, output_path))
        if file:
            write_result = write_posed_shape(
                file, result.posed_geometry.vertices, result.map.jacobians, path, copy_external_files=True
            )
        else:
            write_result = result.save(path)
        name, content = _bundle_files(write_result.paths, Path(directory))
    return Download(name, content, write_error, " ".join([*write_result.notes, *warnings]), not warnings)
