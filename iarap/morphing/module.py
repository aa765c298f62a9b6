"""The Lightning classes that train a morph: its module, and a callback that limits the CPU time."""

import math
from time import process_time
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch import Tensor

from iarap.morphing.endpoints import Placement
from iarap.morphing.equations import append_time_coordinate
from iarap.morphing.losses import LevelSetLoss
from iarap.morphing.motions import FlowMotion
from iarap.training.modules import StepModule
from iarap.training.optimizers import MORPH_SCHEDULE


class MorphModule(StepModule):
    """Trains a motion on a `SpacetimeDataModule`. By default a `FlowMotion` with a `LevelSetLoss`.

    See `StepModule` for the arguments.

    Example:
        module, data = iarap.MorphModule(), iarap.SpacetimeDataModule("figure.ply", "posed.ply")
        Trainer(max_steps=2000).fit(module, data)
        vertices, faces = data.pair.morph(module.network).extract(0.5)
    """

    default_components = FlowMotion, LevelSetLoss, MORPH_SCHEDULE

    def forward(self, points: Tensor, time: float) -> Tensor:
        """Evaluate the network at `points` (N, D) and `time`, without detail transfer or volume offset.

        The points and the returned values (N,) are in input coordinates.
        """
        center, scale, rotation = Placement(**self.placement).interpolate_transform(time)
        normalized_points = (points - points.new_tensor(center)) @ points.new_tensor(rotation) / scale
        events = append_time_coordinate(normalized_points.to(self.dtype), time)
        return self.network.network(events)[0] * scale


class CpuBudget(Callback):
    """Stops training when this process's CPU time reaches `seconds`, if steps still remain.

    After each step, the module's `steps` is set to the number of steps that the budget is projected to allow,
    so that its learning rate decay and its loss ramps finish within the budget.
    """

    def __init__(self, seconds: float) -> None:
        self.budget_seconds = seconds
        self.elapsed_seconds = 0.0

    def state_dict(self) -> dict[str, float]:
        return {"spent": self.elapsed_seconds}

    def load_state_dict(self, state_dict: dict[str, float]) -> None:
        self.elapsed_seconds = state_dict["spent"]

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.start_time = process_time() - self.elapsed_seconds
        self.max_steps = module.total_steps
        self._update_schedule(trainer, module)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        self.elapsed_seconds = trainer.strategy.broadcast(process_time() - self.start_time)
        self._update_schedule(trainer, module)

    def _update_schedule(self, trainer: Trainer, module: Any) -> None:
        if not self.elapsed_seconds:
            return
        projected_steps = math.ceil(trainer.global_step * self.budget_seconds / self.elapsed_seconds)
        module.steps = min(self.max_steps, projected_steps)
        trainer.should_stop |= self.elapsed_seconds >= self.budget_seconds
