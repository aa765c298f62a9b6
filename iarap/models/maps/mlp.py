"""The roto-translation map d(x) = R(x) x + t(x) of Eq. 3 to 5."""

import math

import torch
from torch import Tensor, nn

from iarap.geometry.transforms.rotations import apply_euler_rotation
from iarap.models.layers import (
    Depth,
    FourierFeatures,
    MapArchitecture,
    Mlp,
    OctaveCount,
    PaperMlp,
    Width,
    build_octave_frequencies,
)
from iarap.models.maps.base import Map

OUTPUT_SIZE = 6  # three Euler angles and a translation
# In the fast architecture the outputs are scaled down, so that the hidden layers learn faster than the last.
ANGLE_OUTPUT_SCALE = 0.3
TRANSLATION_OUTPUT_SCALE = 0.1


class MlpMap(Map, kind="mlp_map"):
    """A non-invertible map whose MLP predicts Euler angles and a translation per point."""

    network: nn.Module

    def __init__(
        self,
        architecture: MapArchitecture = "fast",
        width: Width = 64,
        depth: Depth = 3,
        octaves: OctaveCount = 4,
    ) -> None:
        super().__init__()
        if architecture == "fast":
            self.encoding = FourierFeatures(build_octave_frequencies(3, octaves, math.pi), damping=1)
            self.network = Mlp(self.encoding.output_size, width, depth, OUTPUT_SIZE, "silu", gain=3)
            self.angle_scale = ANGLE_OUTPUT_SCALE
            self.translation_scale = TRANSLATION_OUTPUT_SCALE
        else:
            self.encoding = FourierFeatures(build_octave_frequencies(3, octaves, 2 * math.pi), damping=0)
            self.network = PaperMlp(
                self.encoding.output_size,
                width,
                depth,
                OUTPUT_SIZE,
                geometric_init=False,
                unnormalized_last_layer=architecture == "authors",
            )
            self.angle_scale = 1.0
            self.translation_scale = 1.0

    def _transform_points(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the images (N, 3) of `points` (N, 3), and the Euler angles (3, N) of R(x)."""
        x = points.T.contiguous()
        angles, translations = self.network(self.encoding(x)).split(3)
        angles = angles * self.angle_scale
        mapped = apply_euler_rotation(angles, x).add(translations, alpha=self.translation_scale)
        return mapped.T, angles

    def forward(self, points: Tensor) -> Tensor:
        return self._transform_points(points)[0]

    def forward_with_rotations(self, points: Tensor) -> tuple[Tensor, Tensor]:
        mapped_points, angles = self._transform_points(points)
        identity = torch.eye(3, device=points.device)[..., None].expand(3, 3, len(points))
        return mapped_points, apply_euler_rotation(angles, identity).permute(2, 0, 1)
