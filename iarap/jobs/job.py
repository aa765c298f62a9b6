"""The lifecycle common to all jobs: digesting the inputs, recording, and saving the result."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self

import numpy as np

from iarap.config.schema import Config
from iarap.errors import InputError
from iarap.geometry.arrays import Array
from iarap.results import Result
from iarap.runs.recorder import ResultMedia, RunRecorder
from iarap.runtime.determinism import enforce_determinism
from iarap.runtime.resources import ResourceMonitor
from iarap.runtime.torch_threads import set_torch_threads

INPUT_DIGEST_LENGTH = 16  # in hexadecimal digits


class Job[C: Config]:
    """The context of a job function, which holds the device, the recorder and the resource monitor.

    A job function reads its inputs, calls `set_input_digest`, validates, calls `start_recording`, computes
    its result, and calls `save_output` and `record_result`. Nothing is written before `start_recording`, and
    nothing at all unless the config has an output path such as `run` or `out`.

    Args:
        config: The job's settings.
        show_progress: Whether training shows a progress bar.
        on_input_digest: Called with `config` once `config.inputs` is set. A sweep then assigns its paths.
    """

    def __init__(
        self, config: C, show_progress: bool = False, on_input_digest: Callable[[C], None] | None = None
    ) -> None:
        self.config = config
        self.show_progress = show_progress
        self.on_input_digest = on_input_digest
        self.device = config.trainer.device
        self.recorder = RunRecorder(config)
        self.monitor = ResourceMonitor(self.device, include_children=config.trainer.process_count > 1)

    @property
    def output_path(self) -> Path | None:
        return Path(self.config.out) if self.config.out else None

    @property
    def clip_path(self) -> Path | None:
        return Path(self.config.clip) if self.config.clip else None

    def __enter__(self) -> Self:
        threads = self.config.trainer.threads
        # A job that trains sets the thread count in each training stage.
        thread_count = None if threads == "auto" or self.config.optimizer else threads
        with ExitStack() as stack:
            stack.enter_context(self.monitor)
            stack.enter_context(enforce_determinism(self.device))
            stack.enter_context(set_torch_threads(thread_count))
            stack.enter_context(self.recorder)
            self._contexts = stack.pop_all()
        return self

    def __exit__(self, *exception_info: Any) -> None:
        self._contexts.__exit__(*exception_info)

    def set_input_digest(self, inputs: Iterable[Array]) -> None:
        """Store the digest of `inputs` in the config. A run only resumes on inputs with the same digest."""
        if self.config.run or self.on_input_digest:
            digest = hashlib.sha256()
            for array in inputs:
                digest.update(np.ascontiguousarray(array).data)
            self.config.inputs = digest.hexdigest()[:INPUT_DIGEST_LENGTH]
        if self.on_input_digest:
            self.on_input_digest(self.config)

    def start_recording(self) -> None:
        """Start `recorder`. Call this only after the inputs have been validated."""
        if self.config.optimizer:
            with self.monitor.exclude_elapsed_time():  # Importing Lightning does not count as the job's time.
                import_module("iarap.training.trainer")
        self.recorder.start_recording()

    def save_output(self, result: Result) -> None:
        """Write `result` to the output path, if the job has one."""
        if self.output_path:
            self.recorder.add_output(result.save(self.output_path))

    def record_result(self, result: Result, media: ResultMedia | None = None) -> None:
        """Add the elapsed time and the memory usage to `result.metrics`, and record `result` and `media`."""
        media = media or ResultMedia()
        self.recorder.save_image(media.image)
        result.metrics |= self.monitor.get_metrics()
        self.recorder.record_result(result, media)


def run_job[C: Config](
    config: C, show_progress: bool, on_input_digest: Callable[[C], None] | None = None, **inputs: Any
) -> Any:
    """Run the job of `config` and return its result.

    Args:
        config, show_progress, on_input_digest: As for `Job`.
        inputs: Objects that replace the config's input paths, such as `shape=(vertices, faces)`.
    """
    config.raise_if_invalid()
    required_inputs = []
    for key in config.required_input_keys:
        value = inputs.pop(key, getattr(config, key))
        if value is None:
            raise InputError(f"The setting {key} is missing. Specify it, as in {key}=PATH.")
        required_inputs.append(value)
    if hasattr(config.logger.target, "check_ready"):
        config.logger.target.check_ready(**config.logger.arguments)
    job_function = resolve_name(config.job_function_name)
    with Job(config, show_progress, on_input_digest) as job:
        return job_function(job, *required_inputs, **inputs)
