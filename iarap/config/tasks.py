"""Finding tasks in a task directory, which has a subdirectory per shape with a handle file per task."""

from pathlib import Path

from iarap.errors import InputError
from iarap.formats.documents import DOCUMENT_SUFFIXES


def _find_handle_files(directory: Path) -> dict[str, Path]:
    """Return the path of each handle file under `directory`, by task name."""
    handle_paths = {}
    for path in sorted(directory.glob("*/*")):
        if path.suffix.lower() not in DOCUMENT_SUFFIXES:
            continue
        is_in_run_directory = (path.parent / "config.yaml").exists()
        if not is_in_run_directory:
            handle_paths[f"{path.parent.name}/{path.stem}"] = path
    return handle_paths


def list_tasks(directory: Path) -> list[str]:
    """Return the names of the tasks in `directory`, as SHAPE/HANDLES. Raise InputError if it has no task."""
    task_names = list(_find_handle_files(directory))
    if not task_names:
        raise InputError(
            f"{directory}: contains no tasks: expected files such as SHAPE/rest.ply and SHAPE/TASK.yaml."
        )
    return task_names


def find_task_files(directory: Path, task_name: str, shape_filenames: list[str]) -> tuple[Path, Path]:
    """Return the paths of the shape and the handle file of the task `task_name` in `directory`.

    The shape is the first of `shape_filenames` that exists, or the last if none does.
    """
    handles_path = _find_handle_files(directory).get(task_name)
    if handles_path is None:
        available = ", ".join(list_tasks(directory))
        raise InputError(f"{directory}: has no task {task_name!r}. Choose from {available}.")
    candidates = [handles_path.parent / filename for filename in shape_filenames]
    shape_path = next((path for path in candidates if path.exists()), candidates[-1])
    return shape_path, handles_path


def format_task_sweep(directory: str | None, task_count: int | None = None) -> str:
    """Return the first `task_count` tasks in `directory`, by default all, as the values of a Hydra sweep."""
    if directory is None:
        raise InputError("This experiment needs a task directory. Specify it with tasks=DIRECTORY.")
    task_names = list_tasks(Path(str(directory)))[:task_count]
    return ",".join(f"'{name}'" for name in task_names)
