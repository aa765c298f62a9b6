"""The interface of losses, and a user's additional loss terms."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from iarap.models.serialization import Storable

LossTerms = dict[str, Tensor]  # scalars by name


def resize_buffers(loss: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Resize the buffers of `loss` to their shapes in `state_dict`, since those depend on the data.

    This is a pre-hook of `load_state_dict`. A buffer that `state_dict` lacks keeps its value.
    """
    for name, buffer in list(loss.named_buffers(recurse=False)):
        stored_buffer = state_dict.setdefault(prefix + name, buffer)
        if stored_buffer is not buffer:
            setattr(loss, name, buffer.new_empty(stored_buffer.shape))


class Loss(Storable):
    """A training objective. `loss(network, batch, step, steps)` returns scalar terms by name.

    All terms are logged, and the one named "loss" is minimized. `step` counts from 0, and `steps` is the
    length of the schedule. A subclass keeps its mutable state in buffers, so that checkpoints include it.
    """

    def check_compatibility(self, network: Any, settings: Any) -> None:
        """Raise InputError if this loss does not support `network` or the sampler's `settings`."""

    def add_weighted_sum(self, terms: LossTerms) -> LossTerms:
        """Return `terms` with their sum as "loss". Each is weighted by the attribute of the same name."""
        weighted_terms = [getattr(self, name) * term for name, term in terms.items()]
        return {"loss": torch.stack(weighted_terms).sum(), **terms}


class CustomLossTerm(nn.Module):
    """A user-defined loss term: the scalar `weight * function(network, batch)`."""

    def __init__(self, function: Callable[[Any, Any], Tensor], weight: float = 1.0) -> None:
        super().__init__()
        self.function = function
        self.weight = weight

    def forward(self, network: nn.Module, batch: Any) -> Tensor:
        return self.weight * self.function(network, batch)


def add_custom_terms(
    terms: LossTerms, custom_terms: Mapping[str, Any] | nn.ModuleDict, network: nn.Module, batch: Any
) -> LossTerms:
    """Evaluate `custom_terms` on `network` and `batch`, and add them to `terms` and to its "loss"."""
    custom_values = {name: term(network, batch) for name, term in custom_terms.items()}
    total_loss = sum(custom_values.values(), terms["loss"])
    return terms | custom_values | {"loss": total_loss}
