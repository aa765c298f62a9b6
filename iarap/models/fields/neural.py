"""A signed distance field that is represented by an MLP with Fourier features."""

import math
from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from iarap.errors import InputError
from iarap.geometry.arrays import Array
from iarap.geometry.bounds import Normalization, pad_bounds
from iarap.models.fields.base import Field, compute_clamp_distances
from iarap.models.layers import (
    Architecture,
    Depth,
    FourierFeatures,
    Mlp,
    OctaveCount,
    PaperMlp,
    Width,
    build_octave_frequencies,
)
from iarap.models.serialization import promote_integer_points
from iarap.settings import Injected, Range

NORMALIZED_DOMAIN = ((-1.0, -1.0, -1.0), (1.0, 1.0, 1.0))
FREQUENCY_SPACING_EXPONENT = 1.4  # the frequencies are this power of an evenly spaced sequence
OUTPUT_SCALE = 0.03  # reduces the last layer's effective step size, since the relevant errors are small
LEVEL_PADDING_FACTOR = 1.1  # the bounds of a positive level are padded by this multiple of the level


def _sample_frequencies(count: int, octaves: int) -> Tensor:
    """Return frequency vectors (count, 3) with random directions, and norms from pi to pi 2^(octaves - 1)."""
    roots = torch.linspace(1, 2 ** ((octaves - 1) / FREQUENCY_SPACING_EXPONENT), count)
    norms = math.pi * roots[:, None] ** FREQUENCY_SPACING_EXPONENT
    return norms * normalize(torch.randn(count, 3), dim=1)


class NeuralField(Field, kind="neural_field"):
    """A neural SDF on [-1, 1]^3 in normalized coordinates. Outside that domain, the distance to it is added.

    The `paper` architecture is that of Appendix B. For `centre`, `scale` and `box`, see `set_placement`.
    """

    centre: Tensor
    network: nn.Module

    def __init__(
        self,
        architecture: Architecture = "fast",
        width: Width = 96,
        depth: Depth = 3,
        octaves: OctaveCount = 7,
        waves: Annotated[int, Range(0, 4096), "number of Fourier frequencies of the fast architecture"] = 160,
        centre: Injected[Sequence[float]] = (0.0, 0.0, 0.0),
        scale: Injected[float] = 1.0,
        box: Injected[Sequence[Sequence[float]]] = NORMALIZED_DOMAIN,
    ) -> None:
        super().__init__()
        if architecture == "fast" and not waves:
            raise InputError("The setting waves is 0, but architecture=fast requires 1 or more.")
        self.set_placement(centre, scale, box)
        if architecture == "paper":
            self.encoding = FourierFeatures(build_octave_frequencies(3, octaves, 2 * math.pi), damping=0)
            self.network = PaperMlp(self.encoding.output_size, width, depth, 1, geometric_init=True)
            self.output_scale = 1.0
        else:
            self.encoding = FourierFeatures(_sample_frequencies(waves, octaves), damping=1)
            self.network = Mlp(self.encoding.output_size, width, depth, 1, "silu", gain=3)
            self.output_scale = OUTPUT_SCALE

    def set_placement(self, centre: Sequence[float], scale: float, box: Sequence[Sequence[float]]) -> Self:
        """Set the normalization to `centre` and `scale`, and the bounds to `box`. Return `self`.

        Args:
            centre: (3,) the origin of the normalized coordinates, in input coordinates.
            scale: The length of one normalized unit, in input coordinates.
            box: (2, 3) the bounds of the zero set, in normalized coordinates.
        """
        self.settings |= {"centre": centre, "scale": scale, "box": box}
        self.normalization = Normalization(tuple(centre), scale)
        self.box = np.array(box)
        self.register_buffer("centre", torch.tensor(centre, dtype=torch.float64, device=self.device))
        return self

    def bounds(self, level: float = 0.0) -> Array:
        return pad_bounds(
            self.normalization.denormalize_points(self.box), LEVEL_PADDING_FACTOR * max(level, 0)
        )

    def evaluate_normalized_points(self, points: Tensor) -> Tensor:
        """Return the normalized values (N,) at normalized `points` (N, 3) within the domain."""
        return self.network(self.encoding(points.T))[0] * self.output_scale

    def forward(self, points: Tensor) -> Tensor:
        normalized_points = ((points - self.centre) / self.normalization.scale).float()
        clamped_points = normalized_points.clamp(-1, 1)
        values = self.evaluate_normalized_points(clamped_points)
        values = values + compute_clamp_distances(normalized_points, clamped_points)
        return values.to(promote_integer_points(points).dtype) * self.normalization.scale
