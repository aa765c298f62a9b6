"""The interface of samplers, whose batches depend only on the seed, the rank and the step."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
import torch


def sample_indices(size: int, sample_count: int, generator: torch.Generator) -> torch.Tensor:
    """Return `sample_count` uniform indices below `size`, with replacement, on the device of `generator`."""
    return torch.randint(size, (sample_count,), generator=generator, device=generator.device)


class Sampler:
    """An infinite sequence of batches. A subclass implements `sample_batch`.

    Each rank gets different batches, and a resumed run gets the same batches as an uninterrupted run.

    Args:
        seed: The seed from which each batch's generator is derived.
        placement: The transform from the batches' normalized coordinates to input coordinates, as JSON
            values. Checkpoints store it.
    """

    settings: Any = None  # a subclass's `data` settings, which the loss may check

    def __init__(self, seed: int, placement: dict[str, Any]) -> None:
        self.seed = seed
        self.placement = placement

    def create_generator(self, device: torch.device, *keys: int) -> torch.Generator:
        """Return a generator on `device`, whose state depends only on the sampler's seed and on `keys`."""
        state = np.random.SeedSequence([self.seed, len(keys), *keys]).generate_state(1, np.uint64)
        return torch.Generator(device).manual_seed(int(state[0]))

    def validate_settings(self) -> None:
        """Raise InputError if no batch can be sampled with `settings`."""

    def prepare_pools(self, device: torch.device) -> None:
        """Precompute, on `device`, the data that all batches are sampled from."""

    def sample_batch(self, generator: torch.Generator) -> Any:
        """Return one batch, on the device of `generator`."""
        raise NotImplementedError

    def iterate_batches(self, device: torch.device, rank: int = 0, first_step: int = 0) -> Iterator[Any]:
        """Yield the batches of `rank` on `device`, indefinitely, starting with that of `first_step`."""
        for step in count(first_step):
            yield self.sample_batch(self.create_generator(device, rank, step))
