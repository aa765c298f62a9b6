"""The public DataModules, which load shapes. Checkpoints store their settings, but not the shapes."""

from dataclasses import replace
from typing import Any, Self

from iarap.handles.parsing import BoundHandles, load_handles
from iarap.morphing.inputs import ShapePair, load_landmarks, load_morph_solids
from iarap.morphing.samplers import SpacetimeSampler, SpacetimeSettings
from iarap.shapes.loading import load_shape
from iarap.solvers.problem import Problem, build_problem
from iarap.training.samplers.guide import build_patch_sampler
from iarap.training.samplers.patches import SDF_SAMPLING_SETTINGS, PatchSampler, PatchSettings

from .base import DEFAULT_EPOCH_STEPS, SamplerDataModule


class PatchDataModule(SamplerDataModule):
    """Patches of a shape's level sets, with its handles and hints, for a `DeformModule`.

    Args:
        shape, handles: As for `iarap.deform`.
        seed: The random seed. A batch depends only on the seed, the rank and the step.
        epoch_steps: The number of batches in an epoch.
        rigid_start: Factor out the handles' best-fit rigid motion, if it explains most of their displacement.
        settings: Any of the `data` settings, such as `radius` and `density`.

    Example:
        data = iarap.PatchDataModule("figure.ply", "handles.yaml", radius=0.02, density=30)
    """

    sampler: PatchSampler

    def __init__(
        self,
        shape: Any,
        handles: Any,
        seed: int = 0,
        epoch_steps: int = DEFAULT_EPOCH_STEPS,
        rigid_start: bool = True,
        **settings: Any,
    ) -> None:
        shape = load_shape(shape)
        if not isinstance(handles, BoundHandles):
            handles = load_handles(handles).bind_entries(shape)
        patch_settings = PatchSettings(**settings)
        problem = build_problem(shape, handles, patch_settings, seed=seed, rigid_start=rigid_start)
        super().__init__(build_patch_sampler(problem, patch_settings), epoch_steps)
        self.save_hyperparameters(ignore=["shape", "handles"])

    @classmethod
    def from_problem(cls, problem: Problem, epoch_steps: int = DEFAULT_EPOCH_STEPS) -> Self:
        """Create the DataModule for the shape, handles and settings of a solver's `problem`."""
        handles = BoundHandles(problem.constraints, problem.hints)
        return cls(
            problem.shape, handles, problem.seed, epoch_steps, problem.rigid_start, **vars(problem.data)
        )


class SdfDataModule(SamplerDataModule):
    """Points with their signed distances to a shape, for a `FitModule`.

    Args:
        shape: As for `iarap.fit`.
        seed, epoch_steps, settings: As for `PatchDataModule`.
    """

    def __init__(
        self, shape: Any, seed: int = 0, epoch_steps: int = DEFAULT_EPOCH_STEPS, **settings: Any
    ) -> None:
        shape = load_shape(shape)
        sampling_settings = replace(SDF_SAMPLING_SETTINGS, **settings)
        super().__init__(PatchSampler.from_shape_solid(shape, sampling_settings, seed), epoch_steps)
        self.save_hyperparameters(ignore="shape")


class SpacetimeDataModule(SamplerDataModule):
    """Space-time samples between two solids, for a `MorphModule`.

    Args:
        shape, target, landmarks, align: As for `iarap.morph`.
        resolution: The resolution of the solids' distance grids. By default it depends on their surfaces.
        seed, epoch_steps, settings: As for `PatchDataModule`.
    """

    def __init__(
        self,
        shape: Any,
        target: Any,
        landmarks: Any = None,
        align: bool = False,
        resolution: int | None = None,
        seed: int = 0,
        epoch_steps: int = DEFAULT_EPOCH_STEPS,
        **settings: Any,
    ) -> None:
        solids = load_morph_solids(shape, target, [])
        self.pair = ShapePair(solids, load_landmarks(landmarks, solids), align, resolution)
        sampler = SpacetimeSampler(self.pair, SpacetimeSettings(**settings), seed)
        super().__init__(sampler, epoch_steps)
        self.save_hyperparameters(ignore=["shape", "target", "landmarks"])
