"""The commands that need more than one API call: `demo`, `edit` and `evaluate`."""

import filecmp
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import iarap
from iarap.cli.output import print_table, print_written_paths
from iarap.errors import InputError

if TYPE_CHECKING:
    from iarap.editor.server import EditorServer
    from iarap.editor.session import EditorSession


def write_demo_inputs(directory: Path) -> tuple[Path, Path]:
    """Write the demo's mesh and handle file to `directory`, and return their paths.

    Raises:
        InputError: If one of the files exists with different content. Nothing is written in that case.
    """
    from iarap.formats.atomic import write_bytes
    from iarap.formats.shape_io import write_mesh
    from iarap.shapes import demo

    shape_path = directory / "figure.ply"
    handles_path = directory / "handles.yaml"
    with tempfile.TemporaryDirectory() as temporary_directory:
        temporary_paths = {path: Path(temporary_directory, path.name) for path in (shape_path, handles_path)}
        write_mesh(*demo.build_figure_mesh(), temporary_paths[shape_path])
        temporary_paths[handles_path].write_text(demo.HANDLES_YAML)
        for path, temporary_path in temporary_paths.items():
            if path.exists() and not filecmp.cmp(path, temporary_path, shallow=False):
                raise InputError(
                    f"{path}: differs from the demo's file, and would be overwritten. "
                    "Choose another directory with -o."
                )
        for path, temporary_path in temporary_paths.items():
            write_bytes(path, temporary_path.read_bytes())
    return shape_path, handles_path


@contextmanager
def reserve_demo_output(directory: Path) -> Iterator[Path]:
    """Yield the path of the posed demo mesh in `directory`. An existing file must be from an earlier demo."""
    from iarap.formats.output_manifest import OutputManifest

    posed_path = directory / "posed.ply"
    manifest = OutputManifest(directory)
    manifest.check_paths_replaceable([posed_path])
    try:
        yield posed_path
    finally:  # A pose with unmet handles is written too, and then raises SystemExit.
        if posed_path.exists():
            manifest.record_digests([posed_path])


def _is_override(argument: Path) -> bool:
    """Return whether the optional HANDLES `argument` of `iarap edit` is the first override instead."""
    from iarap.formats.documents import DOCUMENT_SUFFIXES

    starts_with_key = re.match(r"[\w.]+=", str(argument)) is not None
    return starts_with_key and argument.suffix.lower() not in DOCUMENT_SUFFIXES


def _print_unsaved_handles(session: EditorSession) -> None:
    """Print the recovery file's path or, if that file is out of date, the unsaved handles of `session`."""
    if session.recovery.is_up_to_date:
        print(f"\nThe unsaved handles are in {session.recovery.path}. The editor will offer to restore them.")
    else:
        text = session.document.serialize_handle_set(session.undo_stack.handle_set, standalone=False)[0]
        print(f"\nThese handles were not saved:\n{text}", end="")


def _run_editor_loop(
    server: EditorServer,
    shape_path: Path,
    handles_path: Path | None,
    output_path: Path | None,
    overrides: list[str],
) -> None:
    """Open an editor session for `shape_path` on `server`, and process its events until interrupted."""
    import torch

    from iarap.editor.app import Editor
    from iarap.editor.session import EditorSession

    if handles_path and _is_override(handles_path):
        overrides = [str(handles_path), *overrides]
        handles_path = None
    torch.set_num_threads(1)  # `iarap deform` does the same, so both compute the same pose.
    session = EditorSession(shape_path, handles_path, output_path, overrides)
    try:
        editor = Editor(server, session)
        while True:
            editor.process_events()
    except KeyboardInterrupt:
        pass
    finally:
        session.close()
        if session.has_unsaved_edits:
            _print_unsaved_handles(session)


def run_editor(
    shape_path: Path,
    handles_path: Path | None,
    output_path: Path | None,
    port: int | None,
    overrides: list[str],
) -> None:
    """Run `iarap edit` on `port`. The server starts first, so the page loads while `shape_path` is read."""
    if find_spec("websockets") is None:
        raise InputError(
            "The editor needs websockets. Install iarap with its extra, as in `pip install '.[editor]'`."
        )

    from iarap.editor.server import HOST, EditorServer, create_listener

    with create_listener(port) as listener, closing(EditorServer(listener)) as server:
        print(f"Open http://{HOST}:{server.port} in a browser. Ctrl+C stops the editor.")
        tunnel_command = f"ssh -L {server.port}:{HOST}:{server.port} THIS_MACHINE"
        print(f"From another machine, first run: {tunnel_command}", flush=True)
        _run_editor_loop(server, shape_path, handles_path, output_path, overrides)


def print_evaluation_report(paths: list[Path], output_directory: Path, view: Mapping[str, Any]) -> None:
    """Run `iarap.evaluate` on `paths`, and print its table, excluded runs, written paths and warnings."""
    from iarap.formats.output_manifest import format_truncated_list

    report = iarap.evaluate(paths, output_directory, view)
    header, *rows = report.table
    print_table(header, rows)
    notes = [
        f"{record.path} is excluded from the means: {record.message or record.status}"
        for record in report.records
        if record.status in ("failed", "unfinished")
    ]
    replaced_names = [record.path.name for record in report.records if record.status == "replaced"]
    if replaced_names:
        names = format_truncated_list(replaced_names)
        notes.append(f"Excluded, because later runs of the same jobs replace them: {names}.")
    print_written_paths(report.written_paths, notes)
    for warning in report.warnings:
        print(f"iarap: {warning}", file=sys.stderr)


def run_hydra_evaluation(overrides: list[str]) -> None:
    """Run `iarap evaluate` with the arguments that conf/evaluate.yaml and `overrides` specify."""
    from iarap.config.compose import compose_config, translate_hydra_errors

    config = compose_config(overrides, config_name="evaluate")
    with translate_hydra_errors():  # Reading a missing value raises.
        paths = [config.paths] if isinstance(config.paths, str) else config.paths
        output_directory = Path(str(config.out))
    print_evaluation_report([Path(str(path)) for path in paths], output_directory, config.view)
