"""The `Solver` protocol, with its input and its output."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from iarap.geometry.arrays import Array
from iarap.geometry.patches.disks import DiskSettings
from iarap.handles.constraints import Constraint
from iarap.handles.hints import Hints
from iarap.handles.parsing import BoundHandles
from iarap.handles.sampler import HandleSampler
from iarap.models.maps.deformation import Deformation
from iarap.shapes.base import Shape
from iarap.solvers.graph.articulation import Articulation

# Receives the completed fraction of the work, or None if that is unknown. It may raise to cancel the solve.
type ProgressCallback = Callable[[float | None], None]


class Problem(NamedTuple):
    """The input of `Solver.solve`, created by `build_problem`.

    Attributes:
        shape: The shape to pose.
        constraints: The handles' source and target points, in input coordinates.
        handles: The same points in normalized coordinates, without their common rigid motion.
        steps: The number of training steps, or the maximum number of iterations.
        hints: The user's joints and stiffness.
        data: The patch settings.
        seed: The seed of every random draw.
        rigid_start: Whether the rigid motion that best fits the handles was factored out.
        record_errors: Whether the solution's history should include distortion errors.
        on_progress: Called periodically with the completed fraction, or None if that is unknown.
    """

    shape: Shape
    constraints: list[Constraint]
    handles: HandleSampler
    steps: int
    hints: Hints
    data: DiskSettings
    seed: int
    rigid_start: bool
    record_errors: bool
    on_progress: ProgressCallback | None


class Solution(NamedTuple):
    """The return value of `Solver.solve`.

    Attributes:
        deformation: The map of space, in input coordinates.
        metrics: Added to the job's metrics.
        notes: Messages for the user.
        mapped: (V, 3) posed vertices of the shape's mesh, if they are more accurate than the map's images.
        history: Rows to log, each with a `step`.
        articulation: The posed skeleton, if the solver has one.
    """

    deformation: Deformation
    metrics: dict[str, float]
    notes: list[str]
    mapped: Array | None = None
    history: Sequence[dict[str, float]] = ()
    articulation: Articulation | None = None


@runtime_checkable
class Solver(Protocol):
    """Any class with a `solve` method, which `model._target_` can name."""

    def solve(self, problem: Problem) -> Solution: ...


def build_problem(
    shape: Shape,
    handles: BoundHandles,
    data: DiskSettings,
    *,
    steps: int = 0,
    seed: int = 0,
    rigid_start: bool = True,
    record_errors: bool = False,
    on_progress: ProgressCallback | None = None,
) -> Problem:
    """Assemble the problem of posing `shape` with `handles`. `Problem` describes the other arguments."""
    return Problem(
        shape=shape,
        constraints=handles.constraints,
        handles=HandleSampler.from_constraints(handles.constraints, shape.normalization, rigid_start),
        steps=steps,
        hints=handles.hints,
        data=data,
        seed=seed,
        rigid_start=rigid_start,
        record_errors=record_errors,
        on_progress=on_progress,
    )
