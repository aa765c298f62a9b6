"""Monitoring a training run: its history, its distortion errors and its progress bar."""

import math
import time
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from torch import Tensor
from torchmetrics import Metric

from iarap.geometry.mesh.core import Mesh
from iarap.geometry.mesh.decimation import decimate_mesh
from iarap.handles.sampler import MAX_POINTS_PER_STEP
from iarap.metrics.distortion import compute_distortion
from iarap.metrics.handle_errors import compute_handle_errors
from iarap.metrics.history import ERROR_COLUMNS, ERROR_PROXY_FACE_COUNT

MIN_MEASUREMENT_INTERVAL = 10  # in steps; one measurement takes about half as long as a step


def _convert_tensors_to_numbers(values: Mapping[str, Any]) -> dict[str, float]:
    return {name: value.item() if torch.is_tensor(value) else value for name, value in values.items()}


def log_step_metrics(trainer: Trainer, step: int, values: Mapping[str, Any]) -> None:
    """Send `values` to the loggers of `trainer`, at a `step` that is counted from 0 as in Lightning.

    `LightningModule.log` is unsuitable: its step count increases by 1 at each resume within an epoch, and it
    repeats a value until the next value is logged.
    """
    for logger in trainer.loggers:
        logger.log_metrics(_convert_tensors_to_numbers(values) | {"epoch": trainer.current_epoch}, step)


class Distortion(Metric):
    """The volume, area, edge, angle and strain errors of a mesh's poses, averaged over updates and ranks.

    Args:
        rest: The mesh at rest, as `(vertices, faces)`. If it encloses no volume, that error is omitted.

    Example:
        errors = iarap.Distortion((vertices, faces))(posed_vertices)
    """

    full_state_update = False
    higher_is_better = False
    error_sums: Tensor
    pose_count: Tensor

    def __init__(self, rest: Mesh) -> None:
        super().__init__()
        self.rest_mesh = Mesh(*rest)
        rest_errors = compute_distortion(self.rest_mesh, self.rest_mesh.vertices)
        self.error_names = [name for name, error in rest_errors.items() if error is not None]
        self.add_state("error_sums", torch.zeros(len(self.error_names)), dist_reduce_fx="sum")
        self.add_state("pose_count", torch.zeros(()), dist_reduce_fx="sum")

    def update(self, posed: Tensor) -> None:
        """Add the errors of the `posed` vertices (V, 3)."""
        errors = compute_distortion(self.rest_mesh, posed.detach().cpu().numpy())
        self.error_sums += self.error_sums.new_tensor([errors[name] for name in self.error_names])
        self.pose_count += 1

    def compute(self) -> dict[str, Tensor]:
        return dict(zip(self.error_names, self.error_sums / self.pose_count, strict=True))


class History(Callback):
    """Records the logged values, and stops the run if the loss is not finite.

    Attributes:
        rows: One dict for each logged step, with the key "step".
        start_time: The `time.monotonic()` at which this process started the run.
        previous_run_seconds: The duration of the run before it was resumed.
        peak_gpu_bytes: The peak of allocated GPU memory, as the maximum over all ranks.

    Example:
        history = iarap.History()
        Trainer(max_steps=750, callbacks=[history]).fit(module, data)
        losses = [row["loss"] for row in history.rows]
    """

    def __init__(self) -> None:
        self.rows: list[dict[str, float]] = []
        self.start_time = time.monotonic()
        self.previous_run_seconds = 0.0
        self.term_names: set[str] = set()
        self.peak_gpu_bytes = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "seconds": self.previous_run_seconds + time.monotonic() - self.start_time,
            "earlier": self.previous_run_seconds,
            "gpu": self.peak_gpu_bytes,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows = state_dict["rows"]
        self.previous_run_seconds = state_dict["seconds"]

    def load_worker_state(self, state_dict: dict[str, Any]) -> None:
        """Copy the final `state_dict` of this callback's copy in a DDP worker process."""
        self.rows = state_dict["rows"]
        self.previous_run_seconds = state_dict["earlier"]
        self.peak_gpu_bytes = state_dict.get("gpu", 0)

    def _update_history_row(self, step: int, values: dict[str, Any]) -> None:
        if not self.rows or self.rows[-1]["step"] != step:
            self.rows.append({"step": step})
        self.rows[-1] |= _convert_tensors_to_numbers(values)

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *_: Any) -> None:
        if "logged" not in outputs:
            return
        self.term_names.update(outputs["logged"])
        self._update_history_row(trainer.global_step, outputs["logged"] | outputs.get("measured", {}))
        # The logged loss is the mean over all ranks, so they all stop at the same step.
        if not math.isfinite(self.rows[-1]["loss"]):
            trainer.should_stop = True

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        epoch_values = {}
        for name, value in trainer.callback_metrics.items():
            column = name.removeprefix("train/")
            if not name.startswith(("loss/", "error/")) and column not in self.term_names:
                epoch_values[column] = value
        self._update_history_row(trainer.global_step, epoch_values)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if module.device.type == "cuda":
            peak_bytes = torch.tensor(torch.cuda.max_memory_allocated(module.device), device=module.device)
            self.peak_gpu_bytes = int(trainer.strategy.all_gather(peak_bytes).max())


class DistortionMonitor(Callback):
    """Logs each distortion error and handle error of a `DeformModule` as `error/NAME`.

    Other callbacks can monitor the values of the last completed epoch, under those names or as
    `train/COLUMN`, where COLUMN is the error's history column, such as `angle_error` or `handle_mean`.

    Args:
        faces: The approximate face count of the decimated proxy mesh on which the errors are measured.
        points: The approximate number of measurements in a run, at steps that log the loss. The errors are
            also measured after each epoch. With `points=0`, they are measured only after each epoch.

    Example:
        Trainer(callbacks=[iarap.DistortionMonitor(), EarlyStopping("error/handle_mean")])
    """

    def __init__(self, faces: int = ERROR_PROXY_FACE_COUNT, points: int = 40) -> None:
        self.proxy_face_count = faces
        self.measurement_count = points

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.measurement_interval = 0  # in steps; 0 measures only after each epoch
        log_interval = trainer.log_every_n_steps
        if self.measurement_count and log_interval:
            min_interval = max(module.total_steps / self.measurement_count, MIN_MEASUREMENT_INTERVAL)
            self.measurement_interval = log_interval * math.ceil(min_interval / log_interval)
        self.sampler = trainer.train_dataloader.sampler
        self.last_measured_step = trainer.global_step
        self.metric = Distortion(decimate_mesh(self.sampler.surface_field.mesh, self.proxy_face_count))

    @torch.no_grad()
    def _measure_and_log_errors(self, module: Any) -> dict[str, float]:
        """Log and return the handle errors of `module`, in input coordinates, and its distortion errors."""

        def map_points(points: Any) -> Tensor:
            return module.network(torch.as_tensor(points).to(module.device, module.dtype)).float().cpu()

        handles = self.sampler.handles
        stride = max(1, len(handles.sources) // MAX_POINTS_PER_STEP)
        mapped_sources = map_points(handles.sources[::stride]).numpy()
        handle_errors = compute_handle_errors(mapped_sources, handles.targets[::stride].cpu().numpy())
        errors = {name: handles.normalization.scale * error for name, error in handle_errors.items()}
        errors |= self.metric(map_points(self.metric.rest_mesh.vertices))
        self.last_measured_step = module.global_step
        logged_errors = {f"error/{name}": error for name, error in errors.items()}
        log_step_metrics(module.trainer, module.global_step - 1, logged_errors)
        return {name: float(error) for name, error in errors.items()}

    def _is_measurement_due(self, trainer: Trainer) -> bool:
        step = trainer.global_step
        if not self.measurement_interval or step % self.measurement_interval != 0:
            return False
        is_epoch_end = trainer.is_last_batch or trainer.should_stop or step == trainer.max_steps
        return step > self.last_measured_step and not is_epoch_end

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        if not self._is_measurement_due(trainer):
            return
        training_submodules = [submodule for submodule in module.network.modules() if submodule.training]
        module.network.eval()  # so that dropout draws no random numbers, and running statistics are kept
        errors = self._measure_and_log_errors(module)
        for submodule in training_submodules:
            submodule.training = True
        outputs["measured"] = {ERROR_COLUMNS[name]: error for name, error in errors.items()}  # for `History`

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        errors = self._measure_and_log_errors(module)
        callback_metrics = {f"error/{name}": error for name, error in errors.items()}
        callback_metrics |= {f"train/{ERROR_COLUMNS[name]}": error for name, error in errors.items()}
        module.log_dict(callback_metrics, logger=False, sync_dist=True)


class StepProgressBar(Callback):
    """Shows the training steps as a progress bar with the text `label`, on standard error."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.progress_bar: Progress | None = None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if not trainer.is_global_zero:
            return
        self.progress_bar = Progress(
            self.label,
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=Console(stderr=True),
            refresh_per_second=4,
        )
        self.task_id = self.progress_bar.add_task("", total=module.total_steps, completed=trainer.global_step)
        self.progress_bar.start()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self.progress_bar:
            self.progress_bar.update(self.task_id, completed=trainer.global_step)

    def on_train_end(self, *_: Any) -> None:
        if self.progress_bar:
            self.progress_bar.stop()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
