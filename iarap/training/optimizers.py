"""The SOAP optimizer, and the schedule that selects an optimizer and its learning rate."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from torch import Tensor

from iarap.settings import LengthRange, Range, UnitInterval

EIGENBASIS_UPDATE_INTERVAL = 10  # in steps
EPSILON = 1e-12  # added to Adam's denominator


def _refine_eigenbasis(covariance: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """Apply one step of orthogonal iteration to the eigenvectors `basis` of `covariance`, both (..., n, n).

    Returns:
        The new basis (..., n, n), with its columns sorted by descending eigenvalue, and the previous index
        (..., n) of each column.
    """
    product = covariance @ basis
    eigenvalues = (basis * product).sum(-2)
    order = eigenvalues.argsort(descending=True)
    sorted_product = product.take_along_dim(order[..., None, :], -1)
    return torch.linalg.qr(sorted_product)[0], order


def _initialize_parameter_state(state: dict[str, Tensor], gradient: Tensor, beta2: float) -> None:
    """Initialize a parameter's empty `state`. The first `gradient` only determines the eigenbases."""
    state["mean"] = torch.zeros_like(gradient)
    state["square"] = torch.zeros_like(gradient)
    if gradient.dim() < 2:
        return
    for side, factor in (("left", gradient), ("right", gradient.mT)):
        covariance = (1 - beta2) * factor @ factor.mT
        _, eigenvectors = torch.linalg.eigh(covariance.double())
        state[f"{side}_covariance"] = covariance
        state[side] = eigenvectors.flip(-1).to(gradient.dtype)


def _update_eigenbases(state: dict[str, Tensor]) -> None:
    """Refine both eigenbases in `state`, and permute the second moment to match their new order."""
    state["left"], row_order = _refine_eigenbasis(state["left_covariance"], state["left"])
    state["right"], column_order = _refine_eigenbasis(state["right_covariance"], state["right"])
    second_moment = state["square"].take_along_dim(row_order[..., None], -2)
    state["square"] = second_moment.take_along_dim(column_order[..., None, :], -1)


class Soap(torch.optim.Optimizer):
    """SOAP (Vyas et al. 2024): Adam in the eigenbases of G G^T and G^T G, for each gradient matrix G.

    A parameter (..., m, n) is a stack of matrices. Each has separate eigenbases, and a stack still takes one
    batched product per operation. pytorch-optimizer's SOAP, the reference in the tests, would use common
    eigenbases for a whole stack. Vectors and scalars are updated by plain Adam.

    Checkpoints store a parameter's state under these keys:
        mean: (..., m, n) the first moment, in the parameter's basis.
        square: (..., m, n) the second moment, in the eigenbases.
        left_covariance, right_covariance: (..., m, m) and (..., n, n) moving averages of G G^T and G^T G.
        left, right: Their eigenvectors, as columns.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, betas: tuple[float, float]) -> None:
        super().__init__(parameters, {"lr": lr, "betas": betas, "step": 0})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update_parameter(parameter, parameter.grad, group)
            group["step"] += 1
        return loss

    def _update_parameter(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        step = group["step"]
        beta1, beta2 = group["betas"]
        if not state:
            _initialize_parameter_state(state, gradient, beta2)
            return
        first_moment = state["mean"].lerp_(gradient, 1 - beta1)
        step_size = group["lr"] * (1 - beta2**step) ** 0.5 / (1 - beta1**step)
        if gradient.dim() < 2:
            denominator = state["square"].lerp_(gradient.square(), 1 - beta2).sqrt().add_(EPSILON)
            parameter.addcdiv_(first_moment, denominator, value=-step_size)
            return

        left_basis = state["left"]
        right_basis = state["right"]
        rotated_gradient = left_basis.mT @ gradient @ right_basis
        denominator = state["square"].lerp_(rotated_gradient.square(), 1 - beta2).sqrt().add_(EPSILON)
        rotated_update = (left_basis.mT @ first_moment @ right_basis).div_(denominator)
        parameter.add_(left_basis @ rotated_update @ right_basis.mT, alpha=-step_size)
        state["left_covariance"].lerp_(gradient @ gradient.mT, 1 - beta2)
        state["right_covariance"].lerp_(gradient.mT @ gradient, 1 - beta2)
        if step % EIGENBASIS_UPDATE_INTERVAL == 0:
            _update_eigenbases(state)


@dataclass(frozen=True)
class Schedule:
    """An optimizer and its learning rate schedule: a linear warmup, halvings, and a linear decay to zero.

    Example:
        iarap.DeformModule(schedule=iarap.Schedule("adam", lr=0.003, decay=0.2))
    """

    name: Annotated[Literal["soap", "adam"], "optimizer, unless a custom one is given"] = "soap"
    lr: Annotated[float, Range(1e-12, 1e12), "peak learning rate"] = 0.025
    betas: Annotated[
        Sequence[float], Range(0, 0.99999), LengthRange(2, 2), "decay rates of the first and second moments"
    ] = (0.9, 0.95)
    warmup: Annotated[int, Range(0, 10_000_000), "number of steps of the learning rate's warmup"] = 20
    decay: Annotated[UnitInterval, "final fraction of the steps, in which the learning rate decays to 0"] = (
        0.5
    )
    halvings: Annotated[
        Sequence[int], Range(1, 10_000_000), LengthRange(0, 32), "steps at which the learning rate is halved"
    ] = ()

    def build_optimizer(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        optimizer_class = torch.optim.Adam if self.name == "adam" else Soap
        return optimizer_class(parameters, self.lr, (self.betas[0], self.betas[1]))

    def compute_lr_factor(self, step: int, total_steps: int) -> float:
        """Return the factor on `lr` at the 0-based `step`. With a decay, it is 0 from `total_steps` on."""
        warmup_factor = (step + 1) / max(self.warmup, 1)
        decay_factor = max(1 - step / total_steps, 0) / self.decay if self.decay else 1.0
        halving_count = sum(step >= halving_step for halving_step in self.halvings)
        return min(1.0, warmup_factor, decay_factor) / 2**halving_count


SDF_SCHEDULE = Schedule(lr=0.025, betas=(0.9, 0.92), decay=0.85)
MORPH_SCHEDULE = Schedule(lr=0.01, betas=(0.9, 0.99), warmup=30, decay=0.6)
