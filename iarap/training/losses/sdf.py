"""The loss that fits a neural SDF."""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch

from iarap.geometry.patches import energies
from iarap.models.fields.neural import NeuralField
from iarap.settings import Weight
from iarap.training.losses.arap import RobustLossThreshold
from iarap.training.losses.base import Loss, LossTerms
from iarap.training.samplers.patches import PatchBatch


@dataclass(eq=False, repr=False)
class SdfLoss(Loss, kind="sdf_loss"):
    """A robust regression to exact distances, or the eikonal loss of Appendix B (Eq. 14 to 17).

    The regression uses only `knee`, and the eikonal loss uses the other settings.
    """

    supervision: Annotated[
        Literal["distances", "eikonal"], "objective: regression to exact distances, or Eq. 14 to 17"
    ] = "distances"
    knee: RobustLossThreshold = 0.002
    zero: Annotated[Weight, "weight of the field's value on the surface (Eq. 14)"] = 3000.0
    eikonal: Annotated[Weight, "weight of the eikonal term (Eq. 15)"] = 100.0
    normals: Annotated[Weight, "weight of the gradient's alignment with the normals (Eq. 16)"] = 50.0
    penalty: Annotated[Weight, "weight of the penalty on small values off the surface (Eq. 17)"] = 3000.0
    sharpness: Annotated[Weight, "factor in the exponent of Eq. 17"] = 100.0

    def forward(self, field: NeuralField, batch: PatchBatch, step: int, steps: int) -> LossTerms:
        patches = batch.patches
        if self.supervision == "distances":
            values = field.evaluate_normalized_points(patches.centres)
            return {"loss": energies.compute_distance_loss(values, patches.levels, self.knee or 0).mean()}
        points = patches.centres.clone().requires_grad_()
        values = field.evaluate_normalized_points(points)
        (gradients,) = torch.autograd.grad(values.sum(), points, create_graph=True)
        surface_normals = patches.normals[: batch.counts[0]]
        terms = energies.compute_eikonal_losses(values, gradients, surface_normals, self.sharpness)
        return self.add_weighted_sum(terms)
