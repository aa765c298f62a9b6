"""Recording a job's config, history, metrics and failure in its run directory and its logger."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self

from PIL import Image

from iarap.config.parsing import serialize_config
from iarap.config.schema import Config
from iarap.errors import InputError
from iarap.formats.documents import write_json
from iarap.formats.images import write_png
from iarap.formats.output_writer import WriteResult
from iarap.geometry.arrays import Array
from iarap.geometry.mesh.core import Mesh
from iarap.metrics.history import get_logged_name
from iarap.results import Result
from iarap.runs.directory import RunDirectory
from iarap.runs.provenance import compute_code_version
from iarap.settings import get_parameters


class ResultMedia(NamedTuple):
    """The image and the mesh of a result, which a logger shows in addition to its metrics."""

    image: Image.Image | None = None
    mesh: Mesh | None = None
    colors: Array | None = None  # (V, 3) RGB from 0 to 1


class RunRecorder:
    """A context manager for a job's run directory and logger. It writes nothing before `start_recording`.

    Attributes:
        logger: The Lightning logger, if the config names one and `start_recording` was called.
        history: The logged values, as one row per step.
        notes: Messages for the user.
        written_paths: The output files so far.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self.logger: Any = None
        self.history: list[dict[str, float]] = []
        self.notes = config.trainer.notes
        self.written_paths: list[Path] = []
        self._lock_context = ExitStack()
        self._has_started = False

    @property
    def directory(self) -> RunDirectory | None:
        return RunDirectory(Path(self.config.run)) if self.config.run else None

    @property
    def needs_media(self) -> bool:
        """Whether a run directory or a logger will receive an image of the result."""
        return bool(self.directory or self.logger)

    def __enter__(self) -> Self:
        if self.directory:
            self.directory.check_availability(self.config.resume)
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        with self._lock_context:
            if self._has_started and self.directory and isinstance(error, Exception):
                self.directory.write_failure(error)
            if self.logger:
                close_logger = getattr(self.logger, "close", self.logger.finalize)
                close_logger("failed" if error else "success")

    def start_recording(self) -> None:
        """Lock the run directory, store the config, and start the logger."""
        document = serialize_config(self.config)
        if directory := self.directory:
            self._lock_context.enter_context(directory.lock_directory())
            # Another job may have used the directory since `__enter__`.
            directory.check_availability(self.config.resume)
            self.notes += directory.record_start(document, compute_code_version(document))
            self._has_started = True
        if self.config.logger.target:
            self._start_logger(document | {"version": compute_code_version(document)._asdict()})

    def _start_logger(self, document: dict[str, Any]) -> None:
        """Instantiate the logger, with `save_dir` and `config` if it accepts them, and log `document`."""
        available = {"save_dir": self.directory.path if self.directory else Path(), "config": document}
        accepted = {parameter.name for parameter in get_parameters(self.config.logger.target)}
        try:
            self.logger = self.config.logger(**{key: available[key] for key in accepted & available.keys()})
        except ModuleNotFoundError as error:
            raise InputError(f"The logger needs a package: {' '.join(str(error).split())}") from None
        self.logger.log_hyperparams(document)

    def log_history(self, rows: Sequence[dict[str, float]]) -> None:
        """Store and log the `rows` of a solver that ran without a Trainer."""
        self.history = list(rows)
        if self.logger:
            for row in rows:
                values = {get_logged_name(column): row[column] for column in row if column != "step"}
                self.logger.log_metrics(values, row["step"])

    def add_output(self, output: WriteResult) -> None:
        """Append the paths and the notes of `output` to `written_paths` and `notes`."""
        self.written_paths += output.paths
        self.notes += [note for note in output.notes if note not in self.notes]

    def save_image(self, image: Image.Image | None) -> None:
        """Write `image` to the run directory. Do nothing if `directory` is None."""
        if self.directory and image:
            write_png(image, self.directory.image_path)
            self.written_paths.append(self.directory.image_path)

    def record_result(self, result: Result, media: ResultMedia) -> None:
        """Complete `result` with the history, paths and notes, then log and store its metrics."""
        result.history = self.history
        result.written_paths = self.written_paths
        result.notes = self.notes
        numeric_metrics = {
            f"result/{name}": value
            for name, value in result.metrics.items()
            if isinstance(value, int | float)
        }
        if hasattr(self.logger, "log_result"):
            self.logger.log_result(numeric_metrics, *media)
        elif self.logger:
            self.logger.log_metrics(numeric_metrics, self.history[-1]["step"] if self.history else 0)
        if directory := self.directory:
            directory.write_history(self.history)
            write_json(directory.metrics_path, result.metrics | {"notes": self.notes})
            self.written_paths.append(directory.path)
