"""The solver that trains a neural map with Lightning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from lightning.pytorch import Callback, Trainer

from iarap.datamodules import PatchDataModule, SamplerDataModule
from iarap.models.fields.base import Field, NormalizedField
from iarap.models.maps.base import Map
from iarap.models.maps.deformation import Deformation
from iarap.models.maps.invertible import InvertibleMap
from iarap.runtime.determinism import reserve_generator
from iarap.solvers.problem import Problem, ProgressCallback, Solution
from iarap.training.modules import DeformModule, StepModule


class TrainFunction(Protocol):
    """Trains `module` on `data` with the additional `callbacks`, and freezes its network."""

    def __call__(
        self, module: StepModule, data: SamplerDataModule, *, callbacks: Sequence[Callback]
    ) -> object: ...


class _ProgressReporter(Callback):
    """Calls `on_progress` with the completed fraction of the steps, before each step."""

    def __init__(self, on_progress: ProgressCallback) -> None:
        self.on_progress = on_progress

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self.on_progress(trainer.global_step / trainer.max_steps)


def _build_rigid_solution(network: Map, problem: Problem) -> Solution:
    """Return the solution of a `problem` that one rigid motion solves. `network` is untrained."""
    with reserve_generator():
        identity_map = network if network.is_initially_identity else InvertibleMap(layers=1)
    note = "One rigid motion satisfies all handles, so training was skipped."
    return Solution(Deformation(identity_map, **problem.handles.placement), {}, [note])


@dataclass
class NetworkSolver:
    """A `Solver` that trains the network of `module` on patches of the problem's shape.

    Attributes:
        module: The untrained map with its loss and optimizer.
        train_function: Runs the Trainer.
        epoch_steps: The number of steps between two calls of the epoch-end callbacks.
        fit_field: Returns a neural SDF to sample the patches from, instead of the shape's mesh.
    """

    module: DeformModule
    train_function: TrainFunction
    epoch_steps: int
    fit_field: Callable[[], Field] | None = None

    def solve(self, problem: Problem) -> Solution:
        """Train the network for `problem`, and return it as a `Deformation` with its patch errors."""
        network = self.module.network
        if problem.handles.is_solved_rigidly:
            return _build_rigid_solution(network, problem)

        normalization = problem.shape.normalization
        data = PatchDataModule.from_problem(problem, self.epoch_steps)
        if self.fit_field:
            data.sampler.field = NormalizedField(self.fit_field(), normalization)
        callbacks = [_ProgressReporter(problem.on_progress)] if problem.on_progress else []
        self.train_function(self.module, data, callbacks=callbacks)
        metrics = data.sampler.compute_patch_errors(network.device, normalization.scale)
        return Solution(Deformation(network, **problem.handles.placement), metrics, [])
