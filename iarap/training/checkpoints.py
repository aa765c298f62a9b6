"""Writing checkpoints atomically, loading them without executing code, and migrating version 1."""

import io
import re
import signal
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO

from iarap.formats.atomic import write_bytes
from iarap.formats.weights import read_tensors


class AtomicCheckpointIO(TorchCheckpointIO):
    """Checkpoint I/O that leaves a valid file even if the process is killed.

    Lightning's default writes to the temporary directory first, from where the move is not atomic.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        buffer = io.BytesIO()  # torch's file writer does not report the cause of a failed write
        torch.save(checkpoint, buffer)
        write_bytes(Path(path), buffer.getvalue())

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_tensors(Path(path), "Delete it to train this run from its first step.")


class TimedCheckpoints(Callback):
    """Saves a checkpoint periodically and when training ends. A run can resume exactly from any step.

    Args:
        path: The checkpoint file, which each save replaces.
        interval_seconds: The minimum time between two saves.
        poll_interval_steps: The number of steps between two checks of the time, which synchronize the ranks.
    """

    def __init__(self, path: Path, interval_seconds: float, poll_interval_steps: int) -> None:
        self.path = path
        self.interval_seconds = interval_seconds
        self.poll_interval_steps = poll_interval_steps
        self.last_save_time = time.monotonic()

    def _save_checkpoint(self, trainer: Trainer) -> None:
        try:
            trainer.save_checkpoint(self.path, weights_only=False)
        except Exception:
            if trainer.world_size > 1:
                # On the parent's SIGTERM, Lightning's handler would communicate with a rank that has exited.
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            raise
        self.last_save_time = time.monotonic()

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if (trainer.global_step - 1) % self.poll_interval_steps != 0:
            return
        is_due = time.monotonic() - self.last_save_time >= self.interval_seconds
        if trainer.strategy.broadcast(is_due):  # rank 0 decides for all ranks
            self._save_checkpoint(trainer)

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        self._save_checkpoint(trainer)


def _migrate_version_1_key(key: str) -> str:
    """Convert the version 1 `state_dict` entry `key`. Every key outside the network belongs to the loss."""
    key = re.sub(r"^(field|motion)\.", "network.", key)
    if key.startswith("network."):
        return key
    return "loss." + re.sub(r"^(pulls|tracers)\.", "", key)


def migrate_version_1_checkpoint(
    checkpoint: dict[str, Any], module_state: dict[str, Any], learning_rate: float
) -> None:
    """Convert `checkpoint` from format version 1, which has other keys, one infinite epoch and no scheduler.

    Args:
        checkpoint: The loaded checkpoint, which is modified.
        module_state: The module's current `state_dict`, which supplies the entries that the checkpoint lacks.
        learning_rate: The scheduled learning rate at the checkpoint's step.
    """
    stored_state = {_migrate_version_1_key(key): value for key, value in checkpoint["state_dict"].items()}
    checkpoint["state_dict"] = {key: stored_state.get(key, value) for key, value in module_state.items()}
    checkpoint["lr_schedulers"] = [{"last_epoch": checkpoint["global_step"], "lr_lambdas": [None]}]
    checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = learning_rate
    del checkpoint["loops"]
