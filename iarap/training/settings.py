"""The `trainer` section of the config. Importing it does not import Lightning."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import torch

from iarap.errors import InputError
from iarap.runtime.devices import UNSUPPORTED_GPU_MESSAGE, count_usable_gpus
from iarap.settings import Injected, Range, StepCount

DEFAULT_LOG_INTERVAL = 20  # in steps, for a long run
AUTO_LOG_INTERVALS = (DEFAULT_LOG_INTERVAL, 10, 5, 2)  # each divides the usual epoch lengths
MIN_LOGGED_STEP_COUNT = 50  # in a run, with `log_every=auto`
CPU_PROCESS_COUNT = 2  # with `devices=all` and no GPU


@dataclass(frozen=True)
class TrainerSettings:
    """The devices and intervals of a training run. `extra` holds other arguments of Lightning's Trainer."""

    accelerator: Annotated[
        Literal["auto", "cpu", "cuda", "gpu"], "device type; auto: a GPU if one is available"
    ] = "auto"
    devices: Annotated[int | Literal["all"], Range(1, 64), "number of devices; more than 1 enables DDP"] = 1
    gpu: Annotated[int, Range(0, 63), "index of the first GPU to use"] = 0
    threads: Annotated[int | Literal["auto"] | None, Range(1, 1024), "CPU thread count; null: all"] = "auto"
    log_every: Annotated[int | Literal["auto"], Range(1, 10**7), "logging interval in steps"] = "auto"
    measure_every: Annotated[StepCount, "steps per epoch, after which callbacks may stop the run"] = 200
    checkpoint_seconds: Annotated[float, Range(0, 1e9), "minimum seconds between checkpoints"] = 2
    extra: Injected[dict[str, Any]] = field(default_factory=dict)

    def get_log_interval(self, steps: int) -> int:
        """Return the logging interval in steps, for a run of `steps` steps."""
        if self.log_every != "auto":
            return self.log_every
        for interval in AUTO_LOG_INTERVALS:
            if steps >= MIN_LOGGED_STEP_COUNT * interval:
                return interval
        return 1

    @property
    def gpu_count(self) -> int:
        """The number of usable GPUs, or 0 with `accelerator=cpu`."""
        return count_usable_gpus() if self.accelerator != "cpu" else 0

    @property
    def _has_unsupported_gpu(self) -> bool:
        return self.accelerator != "cpu" and torch.cuda.device_count() > 0 and self.gpu_count == 0

    @property
    def notes(self) -> list[str]:
        """A list with one warning if a GPU is installed but unsupported, and otherwise an empty list."""
        if self._has_unsupported_gpu:
            return [f"{UNSUPPORTED_GPU_MESSAGE} Jobs run on the CPU until you install a compatible build."]
        return []

    @property
    def process_count(self) -> int:
        """The number of training processes."""
        if self.devices == "all":
            return self.gpu_count or CPU_PROCESS_COUNT
        return self.devices

    @property
    def device(self) -> torch.device:
        """The device of rank 0. Reading it raises InputError if the requested GPUs are not available."""
        gpu_count = self.gpu_count
        if not gpu_count and self.accelerator not in ("cuda", "gpu"):
            return torch.device("cpu")
        required_count = self.gpu + self.process_count
        if required_count <= gpu_count:
            return torch.device("cuda", self.gpu)
        if self._has_unsupported_gpu:
            raise InputError(f"{UNSUPPORTED_GPU_MESSAGE} Set trainer=cpu.")
        raise InputError(
            f"trainer.gpu={self.gpu} and trainer.devices={self.devices} require {required_count} GPUs, "
            f"but {gpu_count} are available. Set trainer=cpu."
        )
