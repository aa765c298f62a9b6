"""Training within a job, with its progress bar, logger, checkpoint and callbacks."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback

from iarap.config.schema import TrainingSection
from iarap.datamodules import SamplerDataModule
from iarap.jobs.job import Job
from iarap.training.callbacks import History, StepProgressBar
from iarap.training.modules import StepModule
from iarap.training.trainer import train_module


def run_training_stage(
    job: Job[Any],
    section: TrainingSection,
    label: str,
    module: StepModule,
    data: SamplerDataModule,
    *,
    callbacks: Sequence[Callback] = (),
) -> None:
    """Train `module` on `data`, and leave its network frozen on the job's device.

    Args:
        job: Provides the seed and the `trainer` settings.
        section: The job's config, or a section of it such as `fit`. Only with the job's config is training
            logged, checkpointed and run with the user's callbacks.
        label: The text of the progress bar.
        module: The network with its loss and optimizer.
        data: The data module that provides the training batches.
        callbacks: Additional Lightning callbacks.
    """
    config = job.config
    recorder = job.recorder
    is_main_training = section is config
    history = History()
    history.start_time = job.monitor.start_time
    all_callbacks = list(callbacks)
    if job.show_progress:
        all_callbacks.append(StepProgressBar(label))
    options: dict[str, Any] = {}
    if is_main_training:
        all_callbacks += [create_callback() for create_callback in config.callbacks.values()]
        options["checkpoint"] = recorder.directory and recorder.directory.checkpoint_path
        options["logger"] = recorder.logger or False
        options["default_root_dir"] = config.run

    train_module(
        module,
        data,
        settings=config.build_trainer_settings(),
        steps=section.steps,
        seed=config.seed,
        history=history,
        callbacks=all_callbacks,
        **options,
    )
    job.monitor.add_gpu_peak(history.peak_gpu_bytes)
    if is_main_training:
        recorder.history = history.rows
        job.monitor.add_previous_run_time(history.previous_run_seconds)
