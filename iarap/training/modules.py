"""The LightningModules, each of which combines a network, a loss and a schedule."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from math import isfinite
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from iarap.errors import InputError
from iarap.models.fields.neural import NeuralField
from iarap.models.maps.deformation import Deformation
from iarap.models.maps.mlp import MlpMap
from iarap.models.serialization import deserialize_module, serialize_module
from iarap.settings import check_settings
from iarap.training.callbacks import log_step_metrics
from iarap.training.checkpoints import migrate_version_1_checkpoint
from iarap.training.losses.arap import ArapLoss
from iarap.training.losses.base import CustomLossTerm, LossTerms, add_custom_terms, resize_buffers
from iarap.training.losses.sdf import SdfLoss
from iarap.training.optimizers import SDF_SCHEDULE, Schedule


def _serialize_component(component: nn.Module) -> dict[str, Any]:
    """Return the description of `component`, or only its class name if it cannot be serialized."""
    return serialize_module(component) or {"kind": type(component).__name__}


class StepModule(LightningModule):
    """The base class of the modules, which minimizes `loss` on a sampler's batches.

    It logs `train/loss`, `train/lr` and each term as `loss/NAME`, every `log_every_n_steps` and at the end of
    each epoch. Losses are averaged over all ranks. Callbacks can also monitor a term as `train/NAME`.

    A checkpoint holds no code. So `load_from_checkpoint` needs `optimizer` and `terms` again, and also a
    network or a loss whose class has no `kind`.

    Args:
        network: The module to train. Its inputs are in the batches' normalized coordinates.
        loss: A `Loss`.
        schedule: The optimizer and its learning rate schedule.
        steps: The length of the schedule and of the loss's ramps. By default, that of the Trainer's run.
        optimizer: A function from parameters to an optimizer, which replaces the schedule's optimizer. The
            schedule still scales its learning rate.
        terms: Additional loss terms by name. Each is a function `(network, batch)` that returns a scalar.
    """

    # A subclass's network class, loss class and schedule, which replace omitted arguments.
    default_components: ClassVar[tuple[Callable[[], nn.Module], Callable[[], nn.Module], Schedule]]
    uses_intra_op_threads: ClassVar[bool] = False  # whether a step is faster on several torch threads

    def __init__(
        self,
        network: Any = None,
        loss: Any = None,
        schedule: Schedule | dict[str, Any] | None = None,
        steps: int | None = None,
        optimizer: Callable[[Iterable[Tensor]], torch.optim.Optimizer] | None = None,
        terms: Mapping[str, Callable[[Any, Any], Tensor]] | None = None,
    ) -> None:
        super().__init__()
        if network is None or loss is None or schedule is None:
            create_network, create_loss, default_schedule = self.default_components
            network = create_network() if network is None else network
            loss = create_loss() if loss is None else loss
            schedule = default_schedule if schedule is None else schedule
        # `load_from_checkpoint` passes the serialized forms of `network`, `loss` and `schedule`.
        self.network: Any = deserialize_module(network)
        self.loss: Any = deserialize_module(loss)
        self.loss.register_load_state_dict_pre_hook(resize_buffers)
        self.schedule = Schedule(**schedule) if isinstance(schedule, dict) else schedule
        check_settings(Schedule, vars(self.schedule))
        self.steps = steps
        self.optimizer_factory = optimizer or self.schedule.build_optimizer
        self.terms = nn.ModuleDict({name: CustomLossTerm(term) for name, term in (terms or {}).items()})
        self.placement: dict[str, Any] = {}  # the sampler's, once training has started
        self.last_logged_step = -1
        self.save_hyperparameters(
            {
                "network": _serialize_component(self.network),
                "loss": _serialize_component(self.loss),
                "schedule": serialize_module(asdict(self.schedule)),
                "steps": steps,
            }
        )

    @property
    def total_steps(self) -> int:
        """The length of the schedule, in optimizer steps."""
        steps = self.steps or self.trainer.estimated_stepping_batches
        if not (isfinite(steps) and steps > 0):
            raise InputError(
                f"The schedule needs a finite, positive number of steps, got {steps}. "
                "Set the Trainer's max_steps or the module's steps."
            )
        return int(steps)

    def get_extra_state(self) -> dict[str, Any]:
        return self.placement

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.placement = state

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        is_version_1 = self.CHECKPOINT_HYPER_PARAMS_KEY not in checkpoint
        if is_version_1:
            lr_factor = self.schedule.compute_lr_factor(checkpoint["global_step"], self.total_steps)
            migrate_version_1_checkpoint(checkpoint, self.state_dict(), self.schedule.lr * lr_factor)

    def on_train_start(self) -> None:
        sampler = self.trainer.train_dataloader.sampler  # type: ignore[union-attr]
        self.loss.check_compatibility(self.network, sampler.settings)
        self.placement = sampler.placement
        self.last_logged_step = -1

    def configure_optimizers(self) -> Any:
        trainable_parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = self.optimizer_factory(trainable_parameters)
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: self.schedule.compute_lr_factor(step, self.total_steps)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    @property
    def _log_interval(self) -> int:
        """The Trainer's `log_every_n_steps`. With 0, nothing is sent to the loggers."""
        return self.trainer.log_every_n_steps  # type: ignore[attr-defined]

    def _is_logging_step(self) -> bool:
        completed_steps = self.global_step + 1
        if self._log_interval and completed_steps % self._log_interval == 0:
            return True
        return self.trainer.is_last_batch or completed_steps == self.trainer.max_steps

    def _log_terms(self, terms: LossTerms, learning_rate: float) -> None:
        """Send `terms` and `learning_rate` to the loggers, and make them available to callbacks."""
        logger_metrics = {"train/loss": terms["loss"], "train/lr": learning_rate}
        logger_metrics |= {f"loss/{name}": term for name, term in terms.items() if name != "loss"}
        callback_metrics = logger_metrics | {f"train/{name}": term for name, term in terms.items()}
        # Written directly, as LearningRateMonitor does, because `self.log` would take half as long as a step.
        self.trainer.callback_metrics.update(
            {name: torch.as_tensor(value).detach() for name, value in callback_metrics.items()}
        )
        step = self.global_step
        if self._log_interval and step != self.last_logged_step:  # gradient accumulation repeats a step
            log_step_metrics(self.trainer, step, logger_metrics)
        self.last_logged_step = step

    def training_step(self, batch: Any) -> dict[str, Any]:
        """Return this rank's "loss" and, at a logging step, the values for `History` under "logged"."""
        terms = self.loss(self.network, batch, self.global_step, self.total_steps)
        terms = add_custom_terms(terms, self.terms, self.network, batch)
        if not self._is_logging_step():
            return {"loss": terms["loss"]}
        # `reduce` averages over the ranks, and overwrites its argument.
        mean_terms = {
            name: self.trainer.strategy.reduce(term.detach().clone()) for name, term in terms.items()
        }
        learning_rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        self._log_terms(mean_terms, learning_rate)
        return {"loss": terms["loss"], "logged": mean_terms | {"lr": learning_rate}}


class DeformModule(StepModule):
    """Trains a map on a `PatchDataModule`, by default an `MlpMap` with an `ArapLoss`. See `StepModule`.

    Example:
        module = iarap.DeformModule(iarap.InvertibleMap())
        Trainer(max_steps=500).fit(module, iarap.PatchDataModule("figure.ply", "handles.yaml"))
        posed_points = module(points)
    """

    default_components = MlpMap, ArapLoss, Schedule()

    @property
    def map(self) -> Deformation:
        """The map in input coordinates, which `iarap.save` can store. It references this module's network."""
        placement = self.placement or {"centre": (0, 0, 0), "scale": 1}
        return Deformation(self.network, **placement).to(self.device)

    def forward(self, points: Tensor) -> Tensor:
        """Return the posed positions (N, 3) of `points` (N, 3), in input coordinates."""
        return self.map(points)


class FitModule(StepModule):
    """Fits a `NeuralField` to an `SdfDataModule`, by default with an `SdfLoss`. See `StepModule`.

    Example:
        module = iarap.FitModule()
        Trainer(max_steps=640).fit(module, iarap.SdfDataModule("figure.ply"))
        iarap.save(module.field, "figure.safetensors")
    """

    default_components = NeuralField, SdfLoss, SDF_SCHEDULE
    uses_intra_op_threads = True

    @property
    def field(self) -> NeuralField:
        """The network as a field in input coordinates, which `iarap.save` can store."""
        return self.network.set_placement(**self.placement) if self.placement else self.network

    def forward(self, points: Tensor) -> Tensor:
        """Return the signed distances (N,) at `points` (N, 3), in input coordinates."""
        return self.field(points)
