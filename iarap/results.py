"""The base class of all job results, and the result of fitting."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from iarap.formats.output_writer import WriteResult
from iarap.formats.weights import write_model
from iarap.models.fields.base import Field


@dataclasses.dataclass(kw_only=True, repr=False)
class Result:
    """The return value of a job.

    Attributes:
        metrics: The content of metrics.json.
        history: The rows of history.csv, one for each logged step.
        written_paths: The files and directories that the job wrote.
        notes: Messages for the user.
    """

    metrics: dict[str, Any]
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    written_paths: list[Path] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(metrics={self.metrics})"

    def save(self, path: str | os.PathLike[str]) -> WriteResult:
        """Write the job's main output to `path`."""
        raise NotImplementedError

    @property
    def warning(self) -> str | None:
        """The defects of the result, one on each line, or None. A result with defects is still written."""
        return self.metrics.get("warning")


@dataclasses.dataclass(kw_only=True, repr=False)
class FitResult(Result):
    """The result of `iarap.fit`, whose `field` is the neural SDF in input coordinates."""

    field: Field

    def save(self, path: str | os.PathLike[str]) -> WriteResult:
        return write_model(self.field, Path(path))
