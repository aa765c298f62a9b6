"""Running one job of a sweep, with a separate run directory, process and GPU, and recording any failure."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from joblib.externals.loky import get_reusable_executor
from joblib.externals.loky.process_executor import TerminatedWorkerError

from iarap.config.identity import RESUMABLE_KEYS, RUNTIME_KEYS, is_key_listed, select_identifying_settings
from iarap.config.overrides import get_override_key, get_override_value
from iarap.config.parsing import serialize_config
from iarap.config.schema import Config
from iarap.errors import PROCESS_KILLED_MESSAGE, IarapError, InputError, OutOfMemoryError
from iarap.formats.weights import is_field
from iarap.jobs.job import run_job
from iarap.runs.directory import RunDirectory, RunLockedError, iterate_numbered_paths
from iarap.runs.provenance import (
    compute_code_version,
    compute_source_digest,
    list_package_changes,
    list_source_changes,
)
from iarap.runtime.devices import acquire_process_gpu
from iarap.runtime.resources import classify_error

IDLE_TIMEOUT_SECONDS = 10  # An idle worker process then exits, which releases its GPU.
# A job's directory is named LABEL-DIGEST, from its overrides and its identifying settings.
MAX_LABEL_LENGTH = 100
SETTINGS_DIGEST_LENGTH = 8
UNLABELED_KEYS = (*RUNTIME_KEYS, *RESUMABLE_KEYS, "experiment", "sweep", "hydra")


class SweepJobResult(NamedTuple):
    """The outcome of one job of a sweep.

    Attributes:
        status: "Done", "Already done" or "Failed".
        directory: The path of the job's run directory, or "" if it has none.
        failure: The error of a failed job.
        note: A message about earlier runs of the job with other code.
        source_digest: The source digest of the iarap that ran the job.
    """

    status: str
    directory: str
    failure: IarapError | None = None
    note: str = ""
    source_digest: str | None = None


class _AlreadyDoneError(Exception):
    """Aborts a job whose run directory already holds its result."""


def get_default_output_path(config: Config) -> str | None:
    """Return the default output path in the run directory of `config`. Only a deform job has one."""
    if not (config.job == "deform" and config.shape and config.run):
        return None
    suffix = ".ply" if is_field(config.shape) else Path(config.shape).suffix
    return str(Path(config.run, f"posed{suffix}"))


def _get_modification_time(run: RunDirectory) -> float:
    return run.config_path.stat().st_mtime


def _format_run_label(overrides: Sequence[str]) -> str:
    """Return a short form of `overrides` that is valid in a file name, such as `radius=0.02,seed=1`."""
    assignments = []
    for override in overrides:
        key = get_override_key(override)
        if not is_key_listed(key, UNLABELED_KEYS):
            assignments.append(f"{key.split('.')[-1]}={get_override_value(override)}")
    unquoted = ",".join(assignments).replace("'", "")
    return re.sub(r"[^\w=,.-]+", "_", unquoted)[:MAX_LABEL_LENGTH] or "job"


def _compute_settings_digest(document: dict[str, Any]) -> str:
    settings_json = json.dumps(select_identifying_settings(document), sort_keys=True)
    return hashlib.sha256(settings_json.encode()).hexdigest()[:SETTINGS_DIGEST_LENGTH]


def _find_matching_runs(
    sweep_directory: Path, document: dict[str, Any], label: str, digest: str
) -> list[RunDirectory]:
    """Return the runs in `sweep_directory` with the identifying settings of `document`, newest first."""
    paths = {*sweep_directory.glob(f"*-{digest}*"), *sweep_directory.glob(f"{label}-*")}
    runs = [
        run
        for run in map(RunDirectory, paths)
        if run.config_path.exists() and not run.find_changed_keys(document)
    ]
    return sorted(runs, key=_get_modification_time, reverse=True)


def _select_run_directory(
    config: Config, sweep_directory: Path, overrides: Sequence[str]
) -> tuple[RunDirectory, str]:
    """Return an earlier run of the job that `config.reuse` accepts, or a new directory if none exists.

    The second value is a note if the job has run with other code, and is otherwise empty.
    """
    document = serialize_config(config)
    label = _format_run_label(overrides)
    digest = _compute_settings_digest(document)
    matching_runs = _find_matching_runs(sweep_directory, document, label, digest)
    versions = {run: [*run.read_versions(), compute_code_version(document)] for run in matching_runs}
    source_changes = {run: list_source_changes(versions[run]) for run in matching_runs}

    reusable_runs = [run for run in matching_runs if config.reuse == "any_code" or not source_changes[run]]
    if reusable_runs:
        # Prefer a finished run, then one with the current source, then the newest.
        run = min(reusable_runs, key=lambda run: (not run.metrics_path.exists(), bool(source_changes[run])))
        changes = ", ".join(source_changes[run] + list_package_changes(versions[run]))
        note = (
            f"It was started with versions that differ from the current ones: {changes}." if changes else ""
        )
        return run, note

    candidates = map(RunDirectory, iterate_numbered_paths(sweep_directory / f"{label}-{digest}"))
    new_run = next(run for run in candidates if not run.config_path.exists())
    runs_with_progress = [
        run for run in matching_runs if run.metrics_path.exists() or run.checkpoint_path.exists()
    ]
    if not runs_with_progress:
        return new_run, ""
    changes = ", ".join(source_changes[runs_with_progress[0]])
    note = (
        f"It was rerun because the code has changed: {changes}. "
        "The earlier run is kept, and reuse=any_code would accept it."
    )
    return new_run, note


def _record_failure(config: Config, run: RunDirectory, error: Exception) -> SweepJobResult:
    """Write `config` and `error` to `run`, unless another job has locked it or the disk is full."""
    if not isinstance(error, RunLockedError):
        with suppress(InputError), run.lock_directory():
            document = serialize_config(replace(config, run=str(run.path)))
            versions = run.read_versions() if run.config_path.exists() else [compute_code_version(document)]
            run.write_config(document, versions)
            run.write_failure(error)
    failure = classify_error(error) or IarapError(f"{type(error).__name__}: {error}")
    return SweepJobResult("Failed", str(run.path), failure)


def _record_killed_job(config: Config, sweep_directory: Path, overrides: Sequence[str]) -> SweepJobResult:
    """Record in `sweep_directory` that the process of the job of `config` was killed.

    Only that process had the digest of the inputs. It is recovered from the newest unfinished run that
    matches `config` in all other settings.
    """
    document = serialize_config(config)
    runs = [RunDirectory(path.parent) for path in sweep_directory.glob("*/config.yaml")]
    candidates = [
        run
        for run in runs
        if not run.metrics_path.exists() and set(run.find_changed_keys(document)) <= {"inputs"}
    ]
    if candidates:
        config.inputs = max(candidates, key=_get_modification_time).read_config()["inputs"]
    run, _ = _select_run_directory(config, sweep_directory, overrides)
    return _record_failure(config, run, OutOfMemoryError(PROCESS_KILLED_MESSAGE))


def _redirect_outputs(config: Config, run: RunDirectory) -> None:
    """Make the job of `config` resume `run`, and write its output and clip inside it."""
    config.run = str(run.path)
    config.resume = True
    config.out = str(run.path / Path(config.out).name) if config.out else get_default_output_path(config)
    if config.clip:
        config.clip = str(run.path / Path(config.clip).name)


def run_sweep_job_in_process(
    config: Config, sweep_directory: Path, overrides: Sequence[str]
) -> SweepJobResult:
    """Run the job of `config` in the calling process. See `run_sweep_job` for the arguments."""
    source_digest = compute_source_digest()
    note = ""

    def assign_run_directory(config: Config) -> None:
        nonlocal note
        run, note = _select_run_directory(config, sweep_directory, overrides)
        _redirect_outputs(config, run)
        if run.metrics_path.exists():
            with suppress(OSError):  # `evaluate` uses the newest run of a job, which must be this one.
                run.config_path.touch()
            raise _AlreadyDoneError

    try:
        if config.trainer.gpu_count:
            config.trainer = replace(config.trainer, gpu=acquire_process_gpu(config.trainer.gpu_count))
        run_job(config, show_progress=False, on_input_digest=assign_run_directory)
    except _AlreadyDoneError:
        return SweepJobResult("Already done", str(config.run), None, note, source_digest)
    except Exception as error:
        if config.run:
            run = RunDirectory(Path(config.run))
        else:  # The job failed before it had read its inputs.
            run, _ = _select_run_directory(config, sweep_directory, overrides)
        return _record_failure(config, run, error)
    return SweepJobResult("Done", str(config.run), None, note, source_digest)


def run_sweep_job(config: Config, sweep_directory: Path, overrides: Sequence[str]) -> SweepJobResult:
    """Run or resume the sweep job of `config`, unless it has already finished.

    The job runs in a child process, so that killing it fails only this job. Later calls reuse the process.

    Args:
        config: The job's settings.
        sweep_directory: The directory that holds the run directories of all jobs.
        overrides: The job's overrides, from which its run directory is named.
    """
    if config.trainer.devices != 1:
        raise InputError(
            "A sweep gives each job one device, so it cannot use DDP: trainer.devices is "
            f"{config.trainer.devices}. Remove -m, or use one device."
        )
    if config.run:
        raise InputError(
            f"Each job of a sweep gets a separate run directory, so run={config.run} is invalid. "
            "Name the sweep with name=NAME instead."
        )
    executor = get_reusable_executor(max_workers=1, timeout=IDLE_TIMEOUT_SECONDS)
    try:
        return executor.submit(run_sweep_job_in_process, config, sweep_directory, overrides).result()
    except TerminatedWorkerError:
        return _record_killed_job(config, sweep_directory, overrides)
    except KeyboardInterrupt, SystemExit:
        executor.shutdown(kill_workers=True)
        raise
