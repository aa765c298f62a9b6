"""Loading a `ResultRecord` for each run or posed mesh to evaluate, including failed runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from iarap.config.identity import INPUT_KEYS, select_identifying_settings
from iarap.errors import InputError
from iarap.formats.documents import read_document
from iarap.formats.weights import FIELD_SUFFIXES
from iarap.metrics.distortion import measure_pose
from iarap.rendering.cameras import AUTOMATIC_VIEW, View
from iarap.rendering.previews import Preview
from iarap.runs.directory import RunDirectory
from iarap.runs.provenance import CodeVersion
from iarap.settings import check_settings, get_settings
from iarap.shapes.base import Shape
from iarap.shapes.loading import load_shape
from iarap.shapes.types import PointCloudShape

# The config keys by which records are never grouped.
NON_SETTING_KEYS = (*INPUT_KEYS, "seed", "task", "inputs", "job", "trainer.measure_every")
IGNORED_DIRECTORY_PREFIXES = (".", "wandb")


@dataclass
class ResultRecord:
    """The settings and the outcome of one run, or of one posed mesh.

    Attributes:
        path: The run directory, or the file of the posed mesh.
        status: `ok`, `unmet` (a handle is too far from its target), `failed`, `unfinished`, or `replaced`
            (the sweep contains a later run of the same job).
        task: The name of the inputs.
        seed: The random seed of a run.
        settings: The values of the settings, by dotted key.
        metrics: The metrics, which are empty unless the run finished.
        message: The warnings and notes, the error, or the reason for `replaced`.
        run_directory: The directory of a run.
        in_memory_preview: The preview of a posed mesh, which has no run directory to load it from.
        versions: Every code version that executed part of the run.
        view: The camera settings for error maps.
    """

    path: Path
    status: str
    task: str = ""
    seed: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    message: str = ""
    run_directory: RunDirectory | None = None
    in_memory_preview: Preview | None = None
    versions: list[CodeVersion] = field(default_factory=list)
    view: View = AUTOMATIC_VIEW

    @property
    def source_digest(self) -> str:
        """The source digests of iarap and of the user's modules in `versions`, joined without duplicates."""
        digests = ["+".join(version.source.values()) for version in self.versions]
        return " then ".join(dict.fromkeys(digests))

    @property
    def has_preview(self) -> bool:
        if self.in_memory_preview:
            return True
        return bool(self.metrics and self.run_directory and self.run_directory.preview_path.exists())

    @property
    def preview(self) -> Preview:
        """The preview of the pose, with this record's `view`. A run's preview is loaded on each access."""
        preview = self.in_memory_preview or Preview.load(RunDirectory(self.path).preview_path)
        return replace(preview, view=self.view)


def parse_view(settings: Any) -> View:
    """Validate the `settings` of a `view` section, and return them as a `View`."""
    valid_keys = get_settings(View).keys()
    if not isinstance(settings, Mapping) or settings.keys() - valid_keys:
        raise InputError(f"view must be a mapping with keys among {', '.join(valid_keys)}, got {settings!r}.")
    check_settings(View, settings, "view.")
    return View(**settings)


def _read_json_object(path: Path) -> dict[str, Any]:
    document = read_document(path, resolve_scalars=True)
    if not isinstance(document, dict):
        raise InputError(
            f"{path}: expected a JSON object, got {type(document).__name__}. Delete it, and resume the run."
        )
    return document


def _get_task_name(config: dict[str, Any]) -> str:
    """Return `config["task"]` if set, falling back to the input paths and then to the input digest."""
    paths = [Path(config[key]) for key in ("shape", "handles", "target") if config.get(key)]
    path_names = [f"{path.parent.name}/{path.name}".lstrip("/") for path in paths]
    return str(config.get("task") or " + ".join(path_names) or config.get("inputs"))


def _read_run_record(run_directory: RunDirectory) -> ResultRecord:
    config = run_directory.read_config()
    identifying_settings = select_identifying_settings(config)
    settings = {key: value for key, value in identifying_settings.items() if key not in NON_SETTING_KEYS}
    shape_suffix = Path(config.get("shape") or "").suffix.lower()
    settings["input"] = "field" if shape_suffix in FIELD_SUFFIXES else "mesh"
    record = ResultRecord(
        path=run_directory.path,
        status="unfinished",
        task=_get_task_name(config),
        seed=config.get("seed"),
        settings=settings,
        run_directory=run_directory,
        versions=run_directory.read_versions(),
        view=parse_view(config.get("view", {})),
    )
    if run_directory.metrics_path.exists():
        record.metrics = _read_json_object(run_directory.metrics_path)
        record.status = "unmet" if record.metrics.get("unmet") else "ok"
        warnings = str(record.metrics.get("warning") or "").splitlines()
        record.message = " ".join([*warnings, *record.metrics.get("notes", ())])
    elif run_directory.failure_path.exists():
        record.status = "failed"
        record.message = str(_read_json_object(run_directory.failure_path).get("error"))
    return record


def _find_run_directories(directory: Path) -> list[RunDirectory]:
    """Find the run directories at or below `directory`, without following symbolic links."""
    if RunDirectory(directory).config_path.exists():
        return [RunDirectory(directory)]
    run_directories = []
    for path in sorted(directory.iterdir()):
        if path.is_dir() and not path.is_symlink() and not path.name.startswith(IGNORED_DIRECTORY_PREFIXES):
            run_directories += _find_run_directories(path)
    return run_directories


def _mark_replaced_records(records: list[ResultRecord]) -> None:
    """Set the status of `records` to `replaced`, except for the latest run of each job in a sweep.

    Rerunning a sweep after its input files or code changed creates new runs. The earlier runs must not count
    as additional seeds.
    """

    def get_config_mtime(record: ResultRecord) -> float:
        return RunDirectory(record.path).config_path.stat().st_mtime

    sweep_records = [record for record in records if (record.path.parent / "multirun.yaml").exists()]
    latest_by_job: dict[str, ResultRecord] = {}
    for record in sorted(sweep_records, key=get_config_mtime, reverse=True):
        job_key = repr((record.path.parent, record.task, record.seed, record.settings))
        latest = latest_by_job.setdefault(job_key, record)
        if latest is not record:
            record.status = "replaced"
            record.message = f"{latest.path.name} is a later run of the same job."


def _read_directory_records(directory: Path) -> list[ResultRecord]:
    run_directories = _find_run_directories(directory)
    if not run_directories:
        raise InputError(f"{directory}: contains no runs. Give the directory of a run or of a sweep.")
    records = [_read_run_record(run_directory) for run_directory in run_directories]
    _mark_replaced_records(records)
    return records


def _load_surface(path: Path) -> Shape:
    shape = load_shape(path)
    if isinstance(shape, PointCloudShape):
        raise InputError(f"{path}: expected a mesh, got points without faces.")
    return shape


def _measure_posed_mesh(rest: Shape, path: Path) -> ResultRecord:
    """Build the record of the mesh at `path`, as a pose of `rest`."""
    posed = _load_surface(path).mesh
    if posed.vertices.shape != rest.mesh.vertices.shape or not np.array_equal(posed.faces, rest.mesh.faces):
        raise InputError(
            f"{path}: has other faces or another vertex count than the rest mesh {rest.name}. "
            "Give a rest mesh, followed by its poses."
        )
    proxy_indices, _ = rest.proxy_indices_and_faces
    posed_proxy_vertices = rest.normalization.normalize_points(posed.vertices[proxy_indices])
    no_handles = np.empty((0, 3))
    preview = Preview(rest.proxy.vertices, posed_proxy_vertices, rest.proxy.faces, no_handles, no_handles)
    distortion, stretch = measure_pose(rest.mesh, posed.vertices)
    metrics = distortion | {"stretch_max": stretch.max_stretch}
    return ResultRecord(
        path, "ok", rest.name, settings={"mesh": str(path)}, metrics=metrics, in_memory_preview=preview
    )


def collect_records(paths: list[Path]) -> list[ResultRecord]:
    """Read the records of `paths`, without duplicates.

    A directory yields a record for each run that it contains, recursively, including itself. The first file
    in `paths` is the rest mesh, and each subsequent file yields a record as a pose of that mesh.
    """
    records = []
    for directory in filter(Path.is_dir, paths):
        records += _read_directory_records(directory)
    mesh_paths = [path for path in paths if not path.is_dir()]
    if mesh_paths:
        rest_path, *posed_paths = mesh_paths
        rest = _load_surface(rest_path)
        rest.require_surface()
        if not posed_paths:
            raise InputError(f"{rest_path}: is the only mesh. Give at least one posed mesh after it.")
        records += [_measure_posed_mesh(rest, path) for path in posed_paths]
    records_by_path = {record.path.resolve(): record for record in records}
    return list(records_by_path.values())
