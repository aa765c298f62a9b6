"""The Implicit-ARAP loss (Eq. 8): the handles' error plus the patches' deviation from rigid motions."""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import torch
from torch import Tensor, nn

from iarap.errors import InputError
from iarap.geometry.patches import energies
from iarap.geometry.patches.meshing import Patches
from iarap.handles.sampler import compute_handle_terms
from iarap.models.maps.base import Map
from iarap.settings import Range, StepCount, UnitInterval, Weight
from iarap.training.losses.base import Loss, LossTerms
from iarap.training.samplers.patches import PatchBatch, PatchSettings, check_density

RampFraction = Annotated[
    UnitInterval, "initial fraction of the steps, over which the handles' targets and weight are ramped up"
]
HandleTolerance = Annotated[
    float | None, Range(1e-6, 1), "error above which a handle point's weight is increased; null: never"
]
WeightUpdateInterval = Annotated[StepCount, "steps between updates of the handle points' weights"]
RobustLossThreshold = Annotated[
    float | None, Range(1e-6, 10), "error above which the penalty is linear; null: no threshold"
]

GUIDE_LOSS_THRESHOLD = 0.1  # a normalized distance, above which the guide's penalty is linear


def is_weight_update_step(step: int, ramp_steps: float, interval: int) -> bool:
    """Return whether `step` is a multiple of `interval`, and `step + 1` is at least `ramp_steps`."""
    return step + 1 >= ramp_steps and step % interval == 0


class _MappedPoints(NamedTuple):
    """The images of all points that a step evaluates."""

    vertices: Tensor  # (P, K, 3) of the patches
    normal_endpoints: Tensor  # (P, 3) of the points at `normal_length` along the normals; empty if unused
    volume_stencil: Tensor  # (4 I, 3) of the stencils at I interior points
    handle_points: Tensor  # (H, 3)
    guide_points: Tensor  # (G, 3)
    predicted_rotations: Tensor | None  # (P, K, 3, 3) with `rotations="predicted"`


@dataclass(eq=False, repr=False)
class ArapLoss(Loss, kind="arap_loss"):
    """The loss of Eq. 8, with additional terms for normals, area, volume and a guide pose.

    Attributes:
        pressure: The Lagrange multiplier that drives the total volume change to zero.
        tension: The Lagrange multiplier that drives the total area change to zero.
        boosts: (N,) the adaptive factor on the weight of each handle point.

    Example:
        iarap.DeformModule(loss=iarap.ArapLoss(arap=0.3, volume=0))
    """

    handle: Annotated[Weight, "weight of the handles"] = 30.0
    ramp: RampFraction = 0.4
    tolerance: HandleTolerance = 0.0006
    boost_every: WeightUpdateInterval = 20
    arap: Annotated[Weight, "weight of the patches' ARAP energy"] = 0.1
    knee: RobustLossThreshold = 0.025
    hardening: Annotated[Weight, "weight of the squared strain above the knee, which prevents necking"] = 0.25
    rotations: Annotated[
        Literal["fitted", "predicted"],
        "ARAP rotations: fitted to each patch, or predicted by the map (Eq. 7)",
    ] = "fitted"
    normal: Annotated[Weight, "weight of the normal term, which resists shear and bending"] = 0.004
    normal_length: Annotated[
        float, Range(1e-4, 1), "offset along the normal for the normal term, independent of the patch radius"
    ] = 0.03
    near: Annotated[Weight, "weight of the near-surface patches, relative to the surface patches"] = 0.008
    far: Annotated[Weight, "weight of the uniformly sampled patches, relative to the surface patches"] = 0.001
    area: Annotated[Weight, "bound on the area's Lagrange multiplier, so that handles can stretch"] = 0.005
    tension_rate: Annotated[Weight, "step size of the area's Lagrange multiplier"] = 0.02
    volume: Annotated[Weight, "weight of the total volume change"] = 0.7
    pressure_rate: Annotated[Weight, "step size of the volume's Lagrange multiplier"] = 0.01
    local_volume: Annotated[Weight, "weight of the volume change at each interior point"] = 0.005
    guide: Annotated[Weight, "weight of the guide points of data.guide"] = 6.0

    def __post_init__(self) -> None:
        self.pressure: Tensor = nn.Buffer(torch.zeros(()))
        self.tension: Tensor = nn.Buffer(torch.zeros(()))
        self.boosts: Tensor = nn.Buffer(torch.ones(0))

    def check_compatibility(self, network: Map, settings: PatchSettings) -> None:
        check_density(settings, requires_triangles=True)
        if self.rotations != "predicted":
            return
        try:
            network.forward_with_rotations(torch.zeros(1, 3).to(next(network.parameters())))
        except NotImplementedError:
            raise InputError(
                "loss.rotations=predicted requires a map that predicts rotations, which this "
                f"{type(network).__name__} does not. With model=invertible, set model.architecture=paper."
            ) from None

    def forward(self, network: Map, batch: PatchBatch, step: int, steps: int) -> LossTerms:
        handles = batch.handles
        assert handles is not None
        ramp_steps = self.ramp * steps
        tolerance = self.tolerance if is_weight_update_step(step, ramp_steps, self.boost_every) else None
        self.boosts = handles.update_weight_factors(self.boosts, network, tolerance)
        handle_batch = handles.sample_batch(batch.generator, step, ramp_steps, self.boosts)
        guide_sources, guide_targets = handles.guide_pairs.unbind(1)
        mapped = self._map_points(network, batch, handle_batch.sources, guide_sources)

        terms = {"arap": self._compute_arap_term(batch, mapped)}
        squared_handle_errors = (mapped.handle_points - handle_batch.targets).square().sum(1)
        terms |= compute_handle_terms(handle_batch, squared_handle_errors)
        loss = self.arap * terms["arap"]
        if len(guide_targets):
            squared_guide_errors = (mapped.guide_points - guide_targets).square().sum(1)
            terms["guide"] = energies.apply_charbonnier_penalty(
                squared_guide_errors, GUIDE_LOSS_THRESHOLD
            ).mean()
            # The guide has its full weight from the first step, while the patches ramp up with the handles.
            loss = handle_batch.ramp_weight * loss + self.guide * terms["guide"]
        loss = loss + self.handle * handle_batch.ramp_weight * (terms["moving"] + terms["pinned"])
        if self.area:
            terms["area"] = self._compute_area_term(batch, mapped.vertices)
        if len(mapped.volume_stencil):
            terms["volume"] = self._compute_volume_term(mapped.volume_stencil)
        return {"loss": loss + terms.get("area", 0) + terms.get("volume", 0), **terms}

    def _map_points(
        self, network: Map, batch: PatchBatch, handle_sources: Tensor, guide_sources: Tensor
    ) -> _MappedPoints:
        """Map the points of `batch`, `handle_sources` (H, 3) and `guide_sources` (G, 3) in one call."""
        patches = batch.patches
        if self.normal:
            normal_endpoints = patches.centres + self.normal_length * patches.normals
        else:
            normal_endpoints = patches.centres[:0]
        point_groups = [
            patches.vertices.flatten(0, 1),
            normal_endpoints,
            energies.build_volume_stencil(batch.interior).flatten(0, 1),
            handle_sources,
            guide_sources,
        ]
        group_sizes = [len(group) for group in point_groups]
        if self.rotations == "predicted":
            points, rotations = network.forward_with_rotations(torch.cat(point_groups))
            predicted_rotations = rotations[: group_sizes[0]].reshape(*patches.vertices.shape, 3)
        else:
            points = network(torch.cat(point_groups))
            predicted_rotations = None
        vertices, endpoints, stencil, handle_points, guide_points = points.contiguous().split(group_sizes)
        vertices = vertices.view(patches.vertices.shape)
        return _MappedPoints(vertices, endpoints, stencil, handle_points, guide_points, predicted_rotations)

    def _compute_patch_energies(self, patches: Patches, mapped: _MappedPoints) -> Tensor:
        """Return the energies (P,) of `patches` at `mapped`: the robust penalty of Eq. 7 + normal term."""
        rotations = mapped.predicted_rotations
        if rotations is None:
            rotations = energies.fit_patch_rotations(patches, mapped.vertices.detach())
        patch_energies = energies.compute_patch_energy(patches, mapped.vertices, rotations)
        if self.normal:
            center_rotations = rotations if mapped.predicted_rotations is None else rotations[:, 0]
            mapped_normals = (mapped.normal_endpoints - mapped.vertices[:, 0]) / self.normal_length
            normal_energies = energies.compute_normal_energy(
                patches.normals, mapped_normals, center_rotations
            )
            patch_energies = patch_energies + self.normal * normal_energies
        if not self.knee:
            return patch_energies
        # Where a guide separates two parts, the space between them must stretch, so hardening is disabled.
        hardening = 0.0 if len(mapped.guide_points) else self.hardening
        return energies.apply_charbonnier_penalty(patch_energies, self.knee) + hardening * patch_energies

    def _compute_arap_term(self, batch: PatchBatch, mapped: _MappedPoints) -> Tensor:
        """Return the weighted sum of the mean energies of the surface, near and far patches of `batch`."""
        patch_energies = self._compute_patch_energies(batch.patches, mapped)
        stratum_weights = [
            patch_energies.new_full((count,), weight / max(count, 1))
            for weight, count in zip((1.0, self.near, self.far), batch.counts, strict=True)
        ]
        return patch_energies @ (torch.cat(stratum_weights) * batch.patches.stiffness)

    def _compute_area_term(self, batch: PatchBatch, mapped_vertices: Tensor) -> Tensor:
        """Update `tension`, and return its product with the surface patches' mean relative area change."""
        surface_count = batch.counts[0]
        mean_change = energies.compute_area_changes(batch.patches, mapped_vertices)[:surface_count].mean()
        self.tension = (self.tension + self.tension_rate * mean_change.detach()).clamp(-self.area, self.area)
        return self.tension * mean_change

    def _compute_volume_term(self, mapped_stencil: Tensor) -> Tensor:
        """Update `pressure`, and return the weighted penalties on det J - 1 for `mapped_stencil` (4 I, 3).

        The mean of det J - 1 has an augmented Lagrangian, and each point's value has a quadratic penalty.
        """
        changes = energies.compute_volume_changes(mapped_stencil.view(-1, 4, 3))
        mean_change = changes.mean()
        self.pressure = self.pressure + self.pressure_rate * mean_change.detach()
        augmented_lagrangian = mean_change * (mean_change + self.pressure)
        return self.volume * augmented_lagrangian + self.local_volume * changes.square().mean()
