"""`iarap train` and train.py, in which Hydra runs one job or a sweep of jobs."""

import math
import re
import sys
from argparse import ArgumentParser, Namespace
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext
from pathlib import Path

import hydra
import joblib
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from iarap.cli.output import print_result, print_table, print_written_paths
from iarap.cli.process import execute_command
from iarap.config.compose import build_config, compose_config, convert_config, translate_hydra_errors
from iarap.config.identity import INPUT_KEYS
from iarap.config.overrides import get_override_key, normalize_overrides, reject_unused_overrides
from iarap.config.parsing import iterate_settings
from iarap.errors import IarapError, OutOfMemoryError
from iarap.jobs.job import run_job
from iarap.jobs.sweeps import SweepJobResult, get_default_output_path, run_sweep_job
from iarap.runs.directory import RunDirectory
from iarap.runs.provenance import compute_source_digest
from iarap.training.settings import TrainerSettings

USAGE = """Run one job, as in `shape=PATH handles=PATH steps=500`, or sweep with -m and key=a,b,c.
--config-dir DIR adds a directory of configs, and --hydra-help lists Hydra's other flags.
The config groups are model, preset, trainer, logger, callbacks, sweep and experiment."""
# With one of these flags, Hydra prints information and runs no job.
INSPECTION_FLAGS = ("--cfg", "-c", "--info", "-i")


class _SweepError(Exception):
    """A job of a sweep failed. `args` holds the class and the message of its IarapError.

    Hydra raises the first of these errors after all jobs have ended.
    """


def _run_single_job(composed_config: DictConfig, options: Namespace) -> None:
    """Run the job of `composed_config` outside a sweep, and print its result."""
    hydra_config = HydraConfig.get()
    config = convert_config(composed_config, hydra_config, options.config_dir, options.name)
    reject_unused_overrides([get_override_key(override) for override in hydra_config.overrides.task], config)

    hydra_run_path = None if hydra_config.run.dir == "." else hydra_config.run.dir
    requested_path = config.run or hydra_run_path
    default_stem = Path("runs", Path(config.shape or "").stem or "job")
    with (
        nullcontext(RunDirectory(Path(requested_path)))
        if requested_path
        else RunDirectory.allocate_directory(default_stem, config.resume)
    ) as run_directory:
        config.run = str(run_directory.path)
        config.out = config.out or get_default_output_path(config)
        print_result(run_job(config, show_progress=True))


def _run_and_report_sweep_job(composed_config: DictConfig, options: Namespace, source_digest: str) -> None:
    """Run the sweep job of `composed_config`, and print its status.

    `source_digest` is the digest of iarap's source at the start of the sweep.
    """
    hydra_config = HydraConfig.get()
    try:
        config = convert_config(composed_config, hydra_config, options.config_dir, options.name)
        result = run_sweep_job(config, Path(hydra_config.sweep.dir), list(hydra_config.overrides.task))
    except IarapError as error:
        result = SweepJobResult("Failed", "", error)

    note = result.note
    if result.source_digest and result.source_digest != source_digest:
        note = f"iarap's code has changed since the sweep started. Rerun the sweep to use one version. {note}"
    line = f"{result.status:14}{result.directory}"
    detail = str(result.failure or note).strip()
    print(f"{line}: {detail}" if detail else line, flush=True)
    if result.failure:
        raise _SweepError(type(result.failure), str(result.failure))


def _compose_sweep_config(
    fixed_overrides: list[Override], swept_values: dict[str, list[str]], options: Namespace
) -> DictConfig:
    """Compose a config for each swept model, to validate `fixed_overrides`, and return the last config."""
    overrides = [str(override.input_line) for override in fixed_overrides]
    for key, values in swept_values.items():
        if key in ("tasks", "experiment"):  # The sweeper's parameters depend on these.
            overrides.append(f"{key}={values[0]}")
    for model in swept_values.get("model", [""]):
        model_overrides = [f"model={model}"] if model else []
        config = compose_config([*overrides, *model_overrides], options.config_dir, options.name)
    return config


def _build_sweep_name(fixed_overrides: list[Override], swept_values: dict[str, list[str]]) -> str:
    """Join the input files' stems and the keys of `swept_values` into a name, such as `bar-bend-radius`."""
    input_stems = [
        Path(str(override.value())).stem
        for override in fixed_overrides
        if override.key_or_group in INPUT_KEYS
    ]
    swept_names = [key.split(".")[-1] for key in swept_values]
    return re.sub(r"[^\w-]+", "_", "-".join(input_stems + swept_names)) or "sweep"


def build_sweep_arguments(overrides: list[str], options: Namespace, launch: bool = True) -> list[str]:
    """Validate `overrides` before Hydra starts, and return the additional arguments that a sweep needs.

    Args:
        overrides: The user's overrides, which may sweep over values.
        options: The parsed `multirun`, `config_dir` and config `name`.
        launch: Whether Hydra will run the jobs, and not only print information.

    Returns:
        No arguments for a single job. For a sweep, a default name, a worker count of one for each GPU or
        core, and the multirun flag.
    """
    with translate_hydra_errors():
        parsed_overrides = OverridesParser.create().parse_overrides(overrides)
    fixed_overrides = [override for override in parsed_overrides if not override.is_sweep_override()]
    swept_values = {
        override.key_or_group: list(override.sweep_string_iterator())
        for override in parsed_overrides
        if override.is_choice_sweep() or override.is_range_sweep()
    }
    config = _compose_sweep_config(fixed_overrides, swept_values, options)
    with translate_hydra_errors():
        sweeper_parameters = OmegaConf.to_container(config.hydra.sweeper, resolve=True)["params"]  # type: ignore[index, call-overload]
    if not (options.multirun or config.hydra.mode == RunMode.MULTIRUN):
        return []

    if "wandb" in swept_values.get("logger", [config.hydra.runtime.choices.logger]):
        from iarap.training.wandb_logger import WandbRun

        WandbRun.check_ready(offline=config.logger.get("offline", False))
    trainer = TrainerSettings(config.trainer.get("accelerator", "auto"))
    print_written_paths([], trainer.notes)
    worker_count = trainer.gpu_count or joblib.cpu_count()
    if not sweeper_parameters:  # Otherwise a config file adds jobs.
        job_count = math.prod(len(values) for values in swept_values.values())
        worker_count = min(worker_count, job_count)

    arguments = []
    if not config.name:
        arguments.append(f"name='{_build_sweep_name(fixed_overrides, swept_values)}'")
    if config.hydra.launcher.get("n_jobs") == -1:
        arguments.append(f"hydra.launcher.n_jobs={worker_count}")
    if launch:
        arguments.append("-m")
    return arguments


def _parse_arguments(arguments: list[str]) -> tuple[Namespace, list[str], list[str]]:
    """Split `arguments` into the options that iarap reads, the overrides, and Hydra's other flags."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-cd", "--config-dir", type=Path)
    parser.add_argument("-cn", "--config-name", dest="name", default="train")
    options, remaining = parser.parse_known_args(arguments)

    hydra_flags = []
    for index, argument in enumerate(remaining):
        is_flag_value = "=" not in argument and remaining[index - 1].startswith("-")
        if argument.startswith("-") or is_flag_value:
            hydra_flags.append(argument)
    overrides = normalize_overrides([argument for argument in remaining if argument not in hydra_flags])
    return options, overrides, hydra_flags


def _print_help(overrides: list[str], options: Namespace) -> None:
    """Print the usage, and the settings of the config that `overrides` select."""
    config = build_config(overrides, None, options.config_dir, options.name)
    print(f"{USAGE}\n\nThe settings of model={config.model.name}:")
    rows = [
        (key, str(value), setting.description, setting.expected_description)
        for key, value, setting in iterate_settings(config)
        if setting
    ]
    print_table(("Setting", "Value", "Meaning", "Takes"), rows)


def run_hydra(arguments: list[str]) -> None:
    """Run `iarap train` with the command-line `arguments`."""
    options, overrides, hydra_flags = _parse_arguments(arguments)
    if options.help:
        _print_help(overrides, options)
        return
    if options.config_dir:
        hydra_flags.append(f"--config-dir={options.config_dir}")
    is_inspecting = any(flag.partition("=")[0] in INSPECTION_FLAGS for flag in hydra_flags)
    sweep_arguments = build_sweep_arguments(overrides, options, launch=not is_inspecting)
    sys.argv[1:] = [*overrides, *sweep_arguments, *hydra_flags]  # `hydra.main` parses `sys.argv`.
    source_digest = compute_source_digest()

    def run_composed_job(composed_config: DictConfig) -> None:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            _run_and_report_sweep_job(composed_config, options, source_digest)
        else:
            raise SystemExit(execute_command(lambda: _run_single_job(composed_config, options)))

    try:
        with translate_hydra_errors():
            hydra.main("pkg://iarap.conf", options.name)(run_composed_job)()
    except BrokenProcessPool:
        raise OutOfMemoryError(
            "A worker of the sweep was killed, possibly for lack of memory. Rerun the sweep to resume it, "
            "with fewer parallel jobs: hydra.launcher.n_jobs=1."
        ) from None
    except _SweepError as error:
        error_class, message = error.args
        raise error_class(
            f"Some jobs of the sweep failed, and the others finished. The first failure: {message}"
        ) from None
