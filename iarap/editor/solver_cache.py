"""Solving a handle set as `iarap deform` does, reusing precomputations from earlier handle sets."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from iarap.config.compose import build_config
from iarap.config.identity import flatten_config, is_key_listed
from iarap.config.overrides import get_override_key
from iarap.config.parsing import serialize_config
from iarap.config.schema import DeformConfig
from iarap.editor.display_mesh import DisplayMesh
from iarap.editor.handle_set import HandleSet
from iarap.errors import InputError
from iarap.geometry.arrays import Array
from iarap.handles.constraints import Constraint
from iarap.handles.parsing import MODEL_NAMES, BoundHandles
from iarap.jobs.deform import build_model
from iarap.jobs.deform_result import DeformationResult, build_deformation_result
from iarap.models.maps.base import Map
from iarap.shapes.base import Shape
from iarap.solvers.graph.precomputation import Precomputer
from iarap.solvers.graph.preview import SkinnedPoints
from iarap.solvers.graph.solver import solve_skeleton
from iarap.solvers.graph_solver import GraphSolver
from iarap.solvers.problem import ProgressCallback, Solution, Solver, build_problem

UNSUPPORTED_SETTINGS = ("subdivide", "fit_first", "out", "run", "animation.frames", "callbacks")


def build_editor_config(
    overrides: Sequence[str], shape_path: Path | None, model: str | None = None
) -> DeformConfig:
    """Return the config of `iarap deform` for `overrides` and `shape_path`, with `model` if it is given.

    Raises:
        InputError: If the config is invalid, or has a setting that the editor does not support.
    """
    if model:
        overrides = [override for override in overrides if get_override_key(override) != "model"]
        overrides.append(f"model={model}")
    config = build_config(overrides, shape_path)
    config.raise_if_invalid()
    if config.model.name not in MODEL_NAMES or not isinstance(config, DeformConfig):
        raise InputError(
            f"The editor cannot use model={config.model.name}. Choose from {', '.join(MODEL_NAMES)}."
        )
    for key, value in flatten_config(serialize_config(config)):
        if value and is_key_listed(key, UNSUPPORTED_SETTINGS):
            raise InputError(f"The editor does not support the setting {key}, got {value}. Remove it.")
    if config.trainer.process_count > 1:
        raise InputError(f"The editor trains on one device, got trainer.devices={config.trainer.devices}.")
    build_model(config)  # validates the model's settings
    return config


def _build_network_solver(config: DeformConfig, network: Map) -> Solver:
    """Return a solver that trains `network`. Lightning is imported here, so the editor starts without it."""
    from iarap.training.modules import DeformModule
    from iarap.training.network_solver import NetworkSolver
    from iarap.training.trainer import train_module

    return NetworkSolver(
        module=config.build_module(DeformModule, network, config.seed),
        train_function=partial(
            train_module, settings=config.build_trainer_settings(), steps=config.steps, seed=config.seed
        ),
        epoch_steps=config.trainer.measure_every,
    )


def _translate_constraint(constraint: Constraint, offset: float) -> Constraint:
    """Return a copy of a stationary `constraint` that moves by `offset` along each axis."""
    handle = constraint.handle
    targets = None if handle.targets is None else handle.targets + offset
    return replace(constraint, handle=replace(handle, translation=np.full(3, offset), targets=targets))


class PreviewData(NamedTuple):
    """The data that a drag preview needs, which is computed before the drag begins."""

    handle_set: HandleSet
    display_mesh: DisplayMesh
    skinned_points: SkinnedPoints
    pose: Array  # (B, 6) the skeleton's pose for `handle_set`


class SolverCache:
    """Solves handle sets on `shape`. Its methods must all be called from one thread.

    `configs` maps each model name that a handle set may use to its config.
    """

    def __init__(self, shape: Shape, configs: dict[str, DeformConfig]) -> None:
        self.shape = shape
        self.configs = configs
        self._precomputer: Precomputer | None = None
        self._last_preview_data: PreviewData | None = None
        self._last_result: DeformationResult | None = None
        self._last_solved_handle_set: HandleSet | None = None

    def _get_precomputer(self) -> Precomputer:
        if self._precomputer is None:
            config = self.configs.get("graph")
            settings = (config.model(), config.data, config.seed) if config else ()
            self._precomputer = Precomputer(self.shape.mesh, self.shape.armature, *settings)
        return self._precomputer

    def prepare_preview(
        self, handle_set: HandleSet, selected_key: int | None, display_mesh: DisplayMesh
    ) -> PreviewData:
        """Prepare previews of `handle_set` on `display_mesh` for a drag of the handle with `selected_key`.

        If that key is not a handle's, the first moving handle is used or, if none moves, the first handle.
        """
        if selected_key not in [item.key for item in handle_set.handles]:
            selected_key = max(handle_set.handles, key=lambda item: item.constraint.is_moving).key
        # The precomputation depends on which handles move, and the dragged one is about to.
        constraints = []
        for item in handle_set.handles:
            constraint = item.constraint
            if item.key == selected_key and not constraint.is_moving:
                constraint = _translate_constraint(constraint, self.shape.diagonal)
            constraints.append(constraint)
        precomputation = self._get_precomputer().build_precomputation(constraints, handle_set.hints)

        previous = self._last_preview_data
        if (
            previous
            and previous.display_mesh is display_mesh
            and previous.skinned_points.data.graph is precomputation.graph
        ):
            skinned_points = previous.skinned_points.replace_precomputation(precomputation)
        else:
            skinned_points = SkinnedPoints(precomputation, display_mesh.points, display_mesh.source_vertices)
        pose = solve_skeleton(precomputation, handle_set.constraints)
        self._last_preview_data = PreviewData(handle_set, display_mesh, skinned_points, pose)
        return self._last_preview_data

    def _solve_handle_set(self, handle_set: HandleSet, on_progress: ProgressCallback) -> Solution:
        config = self.configs[handle_set.model]
        problem = build_problem(
            self.shape,
            BoundHandles(handle_set.constraints, handle_set.hints),
            config.data,
            steps=config.steps,
            seed=config.seed,
            rigid_start=config.rigid_start,
            on_progress=on_progress,
        )
        model = build_model(config)
        if isinstance(model, GraphSolver):
            return model.solve(problem, self._get_precomputer())
        solver = _build_network_solver(config, model) if isinstance(model, Map) else model
        return solver.solve(problem)

    def compute_deformation_result(
        self,
        handle_set: HandleSet,
        on_progress: ProgressCallback = lambda _: None,
        on_vertices: Callable[[Array], None] = lambda _: None,
    ) -> DeformationResult:
        """Solve `handle_set` and compute the metrics, or return the last result if it is for that set.

        Args:
            handle_set: The handles, the hints and the model.
            on_progress: Receives the completed fraction, or None if that is unknown. It may raise to cancel.
            on_vertices: Receives the shape's posed vertices (V, 3) before the metrics are computed, if the
                solver provides them.
        """
        if self._last_result is None or self._last_solved_handle_set is not handle_set:
            config = self.configs[handle_set.model]
            solution = self._solve_handle_set(handle_set, on_progress)
            if solution.mapped is not None:
                on_vertices(solution.mapped)
            self._last_result = build_deformation_result(
                self.shape, handle_set.constraints, solution, config.resolution, config.trainer.device
            )
            self._last_solved_handle_set = handle_set
        return self._last_result
