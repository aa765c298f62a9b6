"""Running Lightning's Trainer with checkpoints, without console output or changes to global state."""

import logging
import math
import os
import pickle
import signal
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.environments import LightningEnvironment  # type: ignore[attr-defined]
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException  # type: ignore[attr-defined]
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException  # type: ignore[attr-defined]

from iarap.datamodules import SamplerDataModule
from iarap.errors import PROCESS_KILLED_MESSAGE, DivergedError, InputError, OutOfMemoryError
from iarap.runtime.determinism import enforce_determinism, seed_generator
from iarap.runtime.torch_threads import set_torch_threads
from iarap.training.callbacks import History
from iarap.training.checkpoints import AtomicCheckpointIO, TimedCheckpoints
from iarap.training.modules import StepModule
from iarap.training.samplers.base import Sampler
from iarap.training.settings import DEFAULT_LOG_INTERVAL, TrainerSettings

LIGHTNING_LOGGERS = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
SIGTERM_EXIT_STATUS = 128 + signal.SIGTERM  # by the shell's convention


def _suppress_lightning_logs() -> None:
    warnings.filterwarnings("ignore", module="lightning")
    for logger in LIGHTNING_LOGGERS:
        logger.setLevel(logging.ERROR)


@contextmanager
def _suppress_lightning_logs_temporarily() -> Iterator[None]:
    with warnings.catch_warnings(), ExitStack() as stack:
        for logger in LIGHTNING_LOGGERS:
            stack.callback(logger.setLevel, logger.level)
        _suppress_lightning_logs()
        yield


@contextmanager
def _preserve_environment() -> Iterator[None]:
    """Restore `os.environ`: Lightning deletes WORLD_SIZE and sets MASTER_PORT and CUDA_DEVICE_ORDER."""
    original_environment = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - original_environment.keys():
            del os.environ[name]
        os.environ.update(original_environment)


class _SilentSpawnStrategy(DDPStrategy):
    """DDP in spawned processes. Lightning's default re-executes the command line, which breaks the API."""

    def __init__(self) -> None:
        super().__init__(start_method="spawn")

    def setup_distributed(self) -> None:
        _suppress_lightning_logs()
        super().setup_distributed()


def _check_ddp_compatibility(sampler: Sampler, module: StepModule) -> None:
    """Raise InputError if `sampler` or `module` cannot be pickled, or the sampler's settings are invalid.

    In a DDP worker process, these errors would be reported as a traceback.
    """
    try:
        pickle.dumps((sampler, module))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(
            f"DDP cannot pickle your code for its worker processes ({error}). "
            "Define it at the top level of a module."
        ) from None
    sampler.validate_settings()


def _format_single_line(error: Exception) -> str:
    return " ".join(str(error).split())


def _translate_worker_error(error: ProcessRaisedException) -> Exception:
    """Return the worker's MemoryError or InputError from the traceback in `error`, or otherwise `error`."""
    last_line = str(error).strip().splitlines()[-1]
    class_name, _, message = last_line.partition(": ")
    if class_name.endswith("MemoryError"):
        return MemoryError(message)
    if class_name == f"{InputError.__module__}.{InputError.__name__}":
        return InputError(message)
    return error


def _build_trainer(
    settings: TrainerSettings, steps: int, callbacks: list[Callback], trainer_arguments: dict[str, Any]
) -> Trainer:
    """Return a Trainer for `steps` steps. `settings` take precedence over `trainer_arguments`."""
    device = settings.device
    process_count = settings.process_count
    arguments = {
        "max_steps": steps,
        "max_epochs": -1,
        "logger": False,
        **trainer_arguments,
        "accelerator": device.type,
        "devices": (
            process_count if device.type == "cpu" else list(range(device.index, device.index + process_count))
        ),
        "strategy": _SilentSpawnStrategy() if process_count > 1 else "auto",
        "log_every_n_steps": settings.get_log_interval(steps),
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_autolog_hparams": False,
        **settings.extra,
    }
    plugins: list[Any] = [AtomicCheckpointIO(), LightningEnvironment(), *arguments.pop("plugins", ())]
    try:
        return Trainer(plugins=plugins, callbacks=callbacks, **arguments)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise InputError(f"Lightning rejected the trainer settings: {_format_single_line(error)}") from None


def _run_trainer(
    trainer: Trainer, module: StepModule, data: SamplerDataModule, resume_path: Path | None
) -> None:
    """Call `trainer.fit`, and translate its exceptions.

    After a signal, Lightning exits with status 0 or 1, and leaves SIGINT ignored. This function instead
    raises KeyboardInterrupt or exits with `SIGTERM_EXIT_STATUS`, and it restores the SIGINT handler.
    """
    sigint_handler = signal.getsignal(signal.SIGINT)
    try:
        trainer.fit(module, datamodule=data, ckpt_path=resume_path)
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise SystemExit(SIGTERM_EXIT_STATUS) from None
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        raise DivergedError from None
    except ProcessRaisedException as error:
        raise _translate_worker_error(error) from None
    except ProcessExitedException as error:
        if error.signal_name == "SIGKILL":
            raise OutOfMemoryError(PROCESS_KILLED_MESSAGE) from None
        raise
    except MisconfigurationException as error:
        raise InputError(f"Lightning rejected the settings: {_format_single_line(error)}") from None
    finally:
        if threading.current_thread() is threading.main_thread() and sigint_handler is not None:
            signal.signal(signal.SIGINT, sigint_handler)
    if trainer.received_sigterm:
        raise SystemExit(SIGTERM_EXIT_STATUS)


def _check_divergence(module: StepModule, history: History) -> None:
    has_finite_losses = all(math.isfinite(row.get("loss", 0)) for row in history.rows)
    has_finite_parameters = all(parameter.isfinite().all() for parameter in module.parameters())
    if not (has_finite_losses and has_finite_parameters):
        raise DivergedError


def train_module(
    module: StepModule,
    data: SamplerDataModule,
    *,
    settings: TrainerSettings,
    steps: int,
    seed: int,
    history: History | None = None,
    callbacks: Sequence[Callback] = (),
    checkpoint: Path | None = None,
    **trainer_arguments: Any,
) -> None:
    """Train `module` on `data`, then freeze its network in float32 on `settings.device`.

    Args:
        module: The network with its loss and optimizer.
        data: The DataModule that provides the batches.
        settings: The devices, threads and intervals.
        steps: The total number of optimizer steps, including those before a checkpoint.
        seed: The seed of torch's global generator during training.
        history: Receives the logged values.
        callbacks: Additional Lightning callbacks.
        checkpoint: The path of the checkpoint to write. If the file exists, training resumes from it.
        trainer_arguments: Additional arguments of Lightning's Trainer.

    Raises:
        DivergedError: A logged loss or a parameter is not finite.
    """
    device = settings.device
    is_distributed = settings.process_count > 1
    history = history or History()
    with ExitStack() as stack:
        stack.enter_context(_suppress_lightning_logs_temporarily())
        stack.enter_context(_preserve_environment())
        stack.enter_context(enforce_determinism(device))
        stack.enter_context(seed_generator(seed))
        stack.enter_context(torch.enable_grad())
        if is_distributed:
            _check_ddp_compatibility(data.sampler, module)
            if not checkpoint:  # the workers return the history through a checkpoint
                checkpoint = Path(stack.enter_context(tempfile.TemporaryDirectory()), "last.ckpt")
        else:
            data.sampler.prepare_pools(device)  # before the thread count is limited

        all_callbacks = [*callbacks, history]
        if checkpoint:
            poll_interval = DEFAULT_LOG_INTERVAL if settings.log_every == "auto" else settings.log_every
            all_callbacks.append(TimedCheckpoints(checkpoint, settings.checkpoint_seconds, poll_interval))
        trainer = _build_trainer(settings, steps, all_callbacks, trainer_arguments)
        if settings.threads != "auto":
            stack.enter_context(set_torch_threads(settings.threads))
        elif not module.uses_intra_op_threads:
            stack.enter_context(set_torch_threads(1))
        resume_path = checkpoint if checkpoint and checkpoint.exists() else None
        _run_trainer(trainer, module, data, resume_path)
        if is_distributed:
            callback_states = AtomicCheckpointIO().load_checkpoint(checkpoint)["callbacks"]
            history.load_worker_state(callback_states[history.state_key])

    _check_divergence(module, history)
    if next(module.network.parameters()).dtype != torch.float32:  # `trainer.precision` converted it
        module.network.float()
    module.network.eval().requires_grad_(False).to(device)
