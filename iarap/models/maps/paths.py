"""Learned trajectories from the rest shape at time 0 to a pose at time 1."""

import math

import torch
from torch import Tensor

from iarap.geometry.transforms.rotations import interpolate_screw_motions
from iarap.models.layers import Depth, FourierFeatures, Mlp, OctaveCount, Width, build_octave_frequencies
from iarap.models.maps.base import Map
from iarap.models.maps.deformation import Deformation
from iarap.models.serialization import Storable

CORRECTION_TERM_COUNT = 3  # terms of the polynomial in time that is added to the screw motion
ROTATION_OUTPUT_SCALE = 0.3
CORRECTION_OUTPUT_SCALE = 0.1


class PathNetwork(Storable, kind="paths"):
    """Predicts each point's path: a screw motion to its posed position, plus a polynomial correction.

    Time is not an input of the network, and the correction is zero at times 0 and 1. So for any weights, the
    paths are smooth and their endpoints are exact.
    """

    def __init__(self, width: Width = 64, depth: Depth = 3, octaves: OctaveCount = 4) -> None:
        super().__init__()
        self.encoding = FourierFeatures(build_octave_frequencies(3, octaves, math.pi), damping=1)
        input_size = self.encoding.output_size + 3
        output_size = 3 + 3 * CORRECTION_TERM_COUNT
        self.network = Mlp(input_size, width, depth, output_size, "silu", gain=3)

    def forward(self, rest_points: Tensor, posed_points: Tensor) -> Tensor:
        """Return the paths from `rest_points` to `posed_points`, both (N, 3) and normalized.

        Returns:
            (N, 2 + CORRECTION_TERM_COUNT, 3) each point's total displacement, the rotation vector of its
            screw motion, and the coefficients of its correction.
        """
        features = torch.cat([self.encoding(rest_points.T), (posed_points - rest_points).T])
        outputs = self.network(features).T
        rotation_vectors = ROTATION_OUTPUT_SCALE * outputs[:, :3]
        coefficients = CORRECTION_OUTPUT_SCALE * outputs[:, 3:]
        paths = torch.cat([posed_points - rest_points, rotation_vectors, coefficients], 1)
        return paths.view(-1, 2 + CORRECTION_TERM_COUNT, 3)


def compute_path_displacements(paths: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
    """Evaluate `paths` at `times`: screw(t) + 4 t (1 - t) sum_k c_k (2 t - 1)^k, with the coefficients c_k.

    Args:
        paths: (N, 2 + CORRECTION_TERM_COUNT, 3) the output of a `PathNetwork`.
        times: (N, 1) or (1, 1), from 0 to 1.

    Returns:
        The displacements (N, 3) from the rest positions, and the corrections (N, 3) that they include.
    """
    monomials = torch.cat([(2 * times - 1) ** degree for degree in range(CORRECTION_TERM_COUNT)], 1)
    corrections = 4 * times * (1 - times) * (monomials[..., None] * paths[:, 2:]).sum(1)
    screw_displacements = interpolate_screw_motions(paths[:, 0], paths[:, 1], times)
    return screw_displacements + corrections, corrections


def apply_normalized_deformation(deformation: Deformation, points: Tensor) -> Tensor:
    """Apply the network and then the rigid motion of `deformation` to normalized float32 `points` (N, 3)."""
    translation = deformation.translation.float()
    rotation = deformation.rotation.float()
    return torch.addmm(translation, deformation.network(points), rotation.T)


class InterpolatedMap(Map):
    """The interpolation along `paths` from the identity to `final_map`, at `time` in [0, 1]."""

    def __init__(self, paths: PathNetwork, final_map: Deformation, time: float) -> None:
        super().__init__()
        self.paths = paths
        self.final_map = final_map
        self.time = time

    def forward(self, points: Tensor) -> Tensor:
        paths = self.paths(points, apply_normalized_deformation(self.final_map, points))
        displacements, _ = compute_path_displacements(paths, points.new_full((1, 1), self.time))
        return points + displacements
