"""The losses of a morph, which fit both endpoints and enforce the level-set equation between them."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from iarap.errors import InputError
from iarap.morphing import equations
from iarap.morphing.endpoints import MorphEndpoints
from iarap.morphing.equations import append_time_coordinate
from iarap.morphing.motions import FlowMotion, FreeFlowMotion, NetworkMotion
from iarap.morphing.samplers import (
    MIN_GRADIENT_NORM,
    TRACER_GROUP_COUNT,
    SpacetimeBatch,
    SpacetimeSettings,
    initialize_tracers,
    jitter_tracers,
    project_tracers,
)
from iarap.settings import Count, Range, UnitInterval, Weight
from iarap.training.losses.base import Loss, LossTerms

NEAR_SURFACE_DISTANCE = 0.05  # the endpoint terms have about full weight within this distance of a surface
# The fraction of the tracers that is also fitted to each endpoint, to remove spurious surfaces there.
ENDPOINT_TRACER_FRACTION = 0.15
STRETCH_SEGMENT_LENGTH = 0.05
STRETCH_SEGMENT_FRACTION = 0.25  # segments per tracer
FLUX_BAND_WIDTH = 0.003  # on thin parts, the flux through a wider band would differ from that of the surface
FLUX_TIME_BIN_COUNT = 12
WASSERSTEIN_PROJECTION_COUNT = 32
TRANSPORT_INTEGRATION_STEPS = 2
LANDMARK_INTEGRATION_STEPS = 6

LandmarkTargetWeight = Annotated[Weight, "weight of the distance from advected landmarks to their targets"]
LandmarkSurfaceWeight = Annotated[Weight, "weight of the distance from advected landmarks to the surface"]


class FieldSamples(NamedTuple):
    """Samples of the field f at events. In training, the tracers precede the uniform events."""

    events: Tensor  # (N, D + 1)
    values: Tensor  # (N,)
    gradients: Tensor  # (N, D + 1)


def _sample_gaussian_vectors(count: int, batch: SpacetimeBatch) -> Tensor:
    """Sample standard normal vectors (count, D) with the generator, dtype and device of `batch`."""
    vectors = batch.endpoint_samples.new_empty(count, batch.endpoints.dimensions)
    return vectors.normal_(generator=batch.generator)


def _compute_transport_distance(motion: FlowMotion, batch: SpacetimeBatch) -> Tensor:
    """Compute the squared sliced Wasserstein distance between the interior samples of `batch`.

    The samples of both solids are first advected by `motion` to one random time.
    """
    events = torch.cat([append_time_coordinate(points, end) for end, points in enumerate(batch.interior)])
    common_time = torch.rand(1, generator=batch.generator, device=events.device)
    trajectory = equations.integrate_trajectory(
        motion.compute_surface_velocity, events, common_time - events[:, -1:], TRANSPORT_INTEGRATION_STEPS
    )
    source_points, target_points = trajectory[-1, :, :-1].chunk(2)
    directions = _sample_gaussian_vectors(WASSERSTEIN_PROJECTION_COUNT, batch)
    return equations.compute_sliced_wasserstein(source_points, target_points, directions)


def compute_landmark_terms(motion: FreeFlowMotion, sources: Tensor, targets: Tensor) -> LossTerms:
    """Compute the landmark terms of `motion` for corresponding points `sources` and `targets` (L, D).

    Returns:
        `landmarks`, the mean distance from an advected source to its target (Eq. 2), and `landmark_surface`,
        the mean of |f| along the trajectories (Eq. 3). There are no terms if L is 0.
    """
    if not len(sources):
        return {}
    trajectory = equations.integrate_trajectory(
        motion.compute_surface_velocity, append_time_coordinate(sources, 0), 1.0, LANDMARK_INTEGRATION_STEPS
    )
    return {
        "landmarks": (trajectory[-1, :, :-1] - targets).norm(dim=1).mean(),
        "landmark_surface": motion.network(trajectory.flatten(0, 1)).abs().mean(),
    }


@dataclass(eq=False, repr=False)
class MorphLoss(Loss, kind="morph_loss"):
    """The endpoint and eikonal terms of all learned morphs. Subclasses override `compute_motion_terms`."""

    tracers: Annotated[Count, "spacetime points per step that follow the moving surface"] = 640
    ends: Annotated[Weight, "weight of the signed distance error at t = 0 and 1"] = 10000.0
    normals: Annotated[Weight, "weight of the gradient direction error at t = 0 and 1"] = 20.0
    far: Annotated[Weight, "relative weight of the ends and normals terms far from the surfaces"] = 0.15
    eikonal: Annotated[Weight, "weight of the eikonal term"] = 10.0

    def __post_init__(self) -> None:
        # The tracers (TRACER_GROUP_COUNT, tracers, D + 1), which the first step initializes.
        self.events: Tensor = nn.Buffer(torch.zeros(0))

    def compute_motion_terms(
        self, motion: Any, samples: FieldSamples, batch: SpacetimeBatch, step: int, total_steps: int
    ) -> LossTerms:
        """Compute the unweighted terms that constrain `motion` between the endpoints.

        `samples` holds f at the tracers, followed by f at `batch.uniform_events`.
        """
        return {}

    def forward(self, motion: NetworkMotion, batch: SpacetimeBatch, step: int, total_steps: int) -> LossTerms:
        endpoints = batch.endpoints
        bounds = endpoints.domain_bounds
        if not len(self.events):
            self.events = initialize_tracers(self.tracers, bounds, batch.generator).to(self.events)
        group_index = step % TRACER_GROUP_COUNT
        tracers = jitter_tracers(self.events[group_index], batch.generator)
        motion_events = torch.cat([tracers, batch.uniform_events])

        tracers_per_end = int(ENDPOINT_TRACER_FRACTION * len(tracers))
        tracer_points = tracers[: 2 * tracers_per_end, :-1].unflatten(0, (2, tracers_per_end))
        end_points = torch.cat([batch.endpoint_samples, tracer_points], 1)
        end_events = [append_time_coordinate(end_points[end], end) for end in (0, 1)]
        target_distances = [endpoints.interpolate_distances(end, end_points[end]) for end in (0, 1)]
        target_gradients = [endpoints.estimate_gradients(end, end_points[end]) for end in (0, 1)]

        # One network evaluation serves all terms.
        values, gradients = motion.evaluate_with_gradient(torch.cat([motion_events, *end_events]), endpoints)
        motion_count = len(motion_events)
        samples = FieldSamples(motion_events, values[:motion_count], gradients[:motion_count])
        motion_terms = self.compute_motion_terms(motion, samples, batch, step, total_steps)
        distance_loss, normal_loss = equations.compute_endpoint_losses(
            values[motion_count:],
            gradients[motion_count:],
            torch.cat(target_distances),
            torch.cat(target_gradients),
            self.far,
            NEAR_SURFACE_DISTANCE,
        )
        terms = {
            "ends": distance_loss,
            "normals": normal_loss,
            "eikonal": equations.compute_weighted_eikonal_loss(values, gradients),
        }
        self.events[group_index] = project_tracers(
            self.tracers, samples.events, samples.values, samples.gradients, bounds, batch.generator
        )
        return self.add_weighted_sum(terms | motion_terms)


@dataclass(eq=False, repr=False)
class ResidualLoss(MorphLoss):
    """The base class of the methods that minimize the residual of a level-set equation."""

    level_set: Annotated[Weight, "weight of the level-set residual"] = 200.0
    off_surface: Annotated[Weight, "weight of the uniform spacetime points, relative to the tracers"] = 0.3

    def compute_level_set_residual(
        self, motion: Any, samples: FieldSamples, endpoints: MorphEndpoints
    ) -> Tensor:
        """Compute df/dt + V . grad f (N,) at `samples`, with the velocity V that this method defines."""
        raise NotImplementedError

    def compute_weighted_mean_square(self, residuals: Tensor) -> Tensor:
        """Sum the mean squares of `residuals` (N,) at tracers and, times `off_surface`, at other events."""
        tracer_squares, uniform_squares = residuals.square().tensor_split([self.tracers])
        return tracer_squares.sum() / max(len(tracer_squares), 1) + self.off_surface * uniform_squares.mean()


@dataclass(eq=False, repr=False)
class LevelSetLoss(ResidualLoss, kind="level_set_loss"):
    """The loss of the paper's method, with additional flux, kinetic, stretching and transport terms.

    The flux term uses the Lagrange `multipliers`, one for each time bin, to drive the mean residual over the
    surface to zero at all times.

    The first fraction `sketch` of the steps is transport pretraining: the velocity is trained only to move
    the source onto the target, initially rigidly, and f is trained to be advected by that velocity. Without
    this phase, parts with a large displacement vanish and reappear instead of being advected.
    """

    normalise: Annotated[bool, "divide the level-set residual by |grad f|"] = True
    flux: Annotated[Weight, "weight of the Lagrange multiplier term on the net surface flux"] = 400.0
    flux_start: Annotated[UnitInterval, "fraction of the steps before the flux term starts"] = 0.25
    flux_rate: Annotated[Weight, "step size of the flux multiplier updates"] = 0.02
    kinetic: Annotated[Weight, "weight of the squared surface speed"] = 0.06
    stretching: Annotated[Weight, "weight of the surface stretching energy"] = 3.0
    knee: Annotated[float, Range(1e-6, 10), "stretching energy above which the penalty is logarithmic"] = 0.01
    sketch: Annotated[float, Range(0, 0.9), "fraction of the steps of transport pretraining"] = 0.125
    transport: Annotated[Weight, "weight of the transport term in pretraining"] = 100.0
    softening: Annotated[UnitInterval, "final stiffness of pretraining, which starts at 1"] = 0.01
    landmarks: LandmarkTargetWeight = 20.0
    landmark_surface: LandmarkSurfaceWeight = 5.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.multipliers: Tensor = nn.Buffer(torch.zeros(FLUX_TIME_BIN_COUNT))

    def check_compatibility(self, network: Any, settings: SpacetimeSettings) -> None:
        if self.sketch and not settings.interior:
            raise InputError(
                f"loss.sketch={self.sketch} requires interior points, but data.interior is 0. "
                "Increase data.interior, or set loss.sketch=0."
            )

    def compute_level_set_residual(
        self, motion: Any, samples: FieldSamples, endpoints: MorphEndpoints
    ) -> Tensor:
        velocities = motion.compute_velocity(samples.events, samples.values)
        return equations.compute_level_set_residual(samples.gradients, velocities)

    def compute_motion_terms(
        self, motion: Any, samples: FieldSamples, batch: SpacetimeBatch, step: int, total_steps: int
    ) -> LossTerms:
        events, values, gradients = samples
        sketch_steps = int(self.sketch * total_steps)
        is_sketch_phase = step < sketch_steps

        # Stretching is measured on short segments in random directions, which start at the first events.
        segment_count = max(1, int(STRETCH_SEGMENT_FRACTION * self.tracers))
        segments = STRETCH_SEGMENT_LENGTH * normalize(_sample_gaussian_vectors(segment_count, batch), dim=1)
        segment_ends = events[:segment_count] + append_time_coordinate(segments, 0)
        _, jacobian = motion.flow.evaluate_with_jacobian(torch.cat([events, segment_ends]))
        transport_distance = _compute_transport_distance(motion, batch) if is_sketch_phase else 0
        all_values = torch.cat([values, values[:segment_count]])
        all_velocities = equations.compute_adaptive_velocity(jacobian, all_values, motion.adaptivity)
        velocities, end_velocities = all_velocities.split([len(events), segment_count])

        residual_velocities = velocities.detach() if is_sketch_phase else velocities
        residuals = equations.compute_level_set_residual(gradients, residual_velocities)
        terms = {"level_set": self._compute_level_set_term(residuals, gradients)}
        stretching = equations.compute_stretching_energy(velocities[:segment_count], end_velocities, segments)
        if self.tracers:
            terms["kinetic"] = velocities[: self.tracers].square().sum(1).mean()
            terms["stretching"] = equations.apply_log_penalty(stretching, self.knee)
            if step >= self.flux_start * total_steps:
                terms["flux"] = self._update_flux_term(samples, residuals)
        if is_sketch_phase:
            stiffness = self.softening ** (step / sketch_steps)
            terms["transport"] = transport_distance + stiffness * stretching
        return terms | compute_landmark_terms(motion, *batch.landmarks)

    def _compute_level_set_term(self, residuals: Tensor, gradients: Tensor) -> Tensor:
        if self.normalise:
            gradient_norms = equations.compute_spatial_gradient_norms(gradients)
            residuals = residuals / gradient_norms.clamp(min=MIN_GRADIENT_NORM)
        return self.compute_weighted_mean_square(residuals)

    def _update_flux_term(self, samples: FieldSamples, residuals: Tensor) -> Tensor:
        """Take a dual ascent step on `multipliers` from the tracers' `residuals`, and return the term."""
        count = self.tracers
        band_weights = equations.compute_gaussian_weights(samples.values[:count].detach(), FLUX_BAND_WIDTH)
        mean_residuals = equations.compute_time_bin_means(
            residuals[:count], band_weights, samples.events[:count, -1], FLUX_TIME_BIN_COUNT
        )
        self.multipliers = self.multipliers + self.flux_rate * mean_residuals.detach()
        return (self.multipliers * mean_residuals).mean()
