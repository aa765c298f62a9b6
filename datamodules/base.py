"""The DataModule that divides a sampler's infinite sequence of batches into epochs."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import LightningDataModule

from iarap.training.samplers.base import Sampler

DEFAULT_EPOCH_STEPS = 50


class StepLoader:
    """A data loader that yields one epoch of the batches of `data_module` at each iteration.

    An epoch starts at the Trainer's current step and is sampled on its device, so a resumed run gets the same
    batches. Without a Trainer, each epoch continues the previous one, on the CPU.
    """

    def __init__(self, data_module: SamplerDataModule) -> None:
        self.data_module = data_module
        self.sampler = data_module.sampler
        self.standalone_batches = self.sampler.iterate_batches(torch.device("cpu"))

    def __len__(self) -> int:
        return self.data_module.epoch_steps

    def __iter__(self) -> Iterator[Any]:
        trainer = self.data_module.trainer
        if trainer:
            batch_index = trainer.global_step * trainer.accumulate_grad_batches
            batches = self.sampler.iterate_batches(
                trainer.strategy.root_device, trainer.global_rank, batch_index
            )
        else:
            batches = self.standalone_batches
        yield from islice(batches, len(self))


class SamplerDataModule(LightningDataModule):
    """Provides the batches of any `sampler`, in epochs of `epoch_steps` batches."""

    def __init__(self, sampler: Sampler, epoch_steps: int = DEFAULT_EPOCH_STEPS) -> None:
        super().__init__()
        self.sampler = sampler
        self.epoch_steps = epoch_steps

    def train_dataloader(self) -> StepLoader:
        return StepLoader(self)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # it was sampled on `device`
