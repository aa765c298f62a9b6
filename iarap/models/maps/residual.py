"""NFGP's map (Yang et al. 2021): contractive residual blocks, inverted by fixed-point iteration."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize

from iarap.models.layers import (
    Depth,
    FourierFeatures,
    LayerCount,
    OctaveCount,
    Width,
    build_octave_frequencies,
    evaluate_mlp,
    initialize_mlp_matrices,
)
from iarap.models.maps.base import Map
from iarap.settings import Range

CONTRACTION_FACTOR = 0.97  # the bound on each residual function's Lipschitz constant
MAX_FIXED_POINT_ITERATIONS = 500
FIXED_POINT_TOLERANCE = 5e-7  # the iteration stops when no coordinate changes by more
TRAINING_ITERATIONS = 8  # fixed-point iterations for training points, which only need to be near the surface
INITIAL_POWER_ITERATIONS = 20

Sharpness = Annotated[
    float, Range(0.1, 1000), "factor s in each block's residual function MLP(s * features) / s"
]
SpectralNormMode = Annotated[
    Literal["unit", "bounded"],
    "spectral norms: 1 with a random initialization, as in NFGP; or at most 1, starting as the identity",
]


class ResidualMap(Map, kind="residual_map"):
    """A sequence of blocks x + h(x), where h is a spectrally normalized MLP of 1-Lipschitz features.

    The blocks form NFGP's network D, which maps deformed space to source space. So `inverse` evaluates them
    directly, and `forward` solves for their input by fixed-point iteration.
    """

    invertible = True

    def __init__(
        self,
        layers: LayerCount = 16,
        width: Width = 24,
        depth: Depth = 1,
        octaves: OctaveCount = 4,
        norms: SpectralNormMode = "bounded",
        sharpness: Sharpness = 1.0,
    ) -> None:
        super().__init__()
        self.encoding = FourierFeatures(build_octave_frequencies(3, octaves, math.pi), damping=1)
        self.encoding.amplitudes /= math.pi  # so that each feature is 1-Lipschitz
        self.sharpness = sharpness
        self.feature_scale = sharpness * CONTRACTION_FACTOR / math.sqrt(2 * octaves + 1)
        layer_sizes = [self.encoding.output_size, *[width] * depth, 3]
        self.matrices = initialize_mlp_matrices(layer_sizes, gain=1, batch_shape=[layers])
        self.min_spectral_norm = 1.0 if norms == "bounded" else 1e-6
        self.is_initially_identity = norms == "bounded"
        if not self.is_initially_identity:
            weight_limit = width**-0.5
            self.matrices[-1].data[..., :-1].uniform_(-weight_limit, weight_limit)
        for index, matrix in enumerate(self.matrices):
            input_size = matrix.shape[2] - 1
            self.register_buffer(f"singular_{index}", normalize(torch.randn(layers, input_size, 1), dim=1))
        self.update_singular_vectors(INITIAL_POWER_ITERATIONS)

    @torch.no_grad()
    def update_singular_vectors(self, iterations: int) -> None:
        """Refine each weight matrix's leading right singular vector by `iterations` power iterations."""
        for index, matrix in enumerate(self.matrices):
            weight = matrix[..., :-1]
            vector = self.get_buffer(f"singular_{index}")
            for _ in range(iterations):
                # The small diagonal term keeps the vector nonzero if the weights are zero.
                vector = normalize(weight.mT @ (weight @ vector) + 1e-6 * vector, dim=1)
            setattr(self, f"singular_{index}", vector)

    def build_residual_functions(self) -> list[Callable[[Tensor], Tensor]]:
        """Return each block's residual function h, from (3, N) to (3, N), with its current weights."""
        normalized_matrices = []  # indexed by MLP layer, and then by block
        for index, matrix in enumerate(self.matrices):
            weight = matrix[..., :-1]
            bias = matrix[..., -1:]
            products = weight @ self.get_buffer(f"singular_{index}")
            squared_norms = products.square().sum(1, keepdim=True)
            spectral_norms = squared_norms.clamp(min=self.min_spectral_norm**2).sqrt()
            normalized_matrices.append(torch.cat([weight / spectral_norms, bias], 2).unbind())
        return [
            partial(self._evaluate_residual, block_matrices)
            for block_matrices in zip(*normalized_matrices, strict=True)
        ]

    def _evaluate_residual(self, matrices: tuple[Tensor, ...], x: Tensor) -> Tensor:
        return evaluate_mlp(matrices, self.encoding(x) * self.feature_scale, "elu") / self.sharpness

    def inverse(self, points: Tensor) -> Tensor:
        x = points.T
        for residual_function in self.build_residual_functions():
            x = x + residual_function(x)
        return x.T

    def forward(self, points: Tensor, exact: bool = True) -> Tensor:
        """Return the images (N, 3) of `points` (N, 3), by iterating x <- y - h(x) for each block's output y.

        With `exact`, the iteration runs until it converges, and otherwise `TRAINING_ITERATIONS` times.
        """
        iteration_count = MAX_FIXED_POINT_ITERATIONS if exact else TRAINING_ITERATIONS
        x = points.T
        for residual_function in reversed(self.build_residual_functions()):
            block_output = x
            for _ in range(iteration_count):
                previous_x = x
                x = block_output - residual_function(x)
                if exact and not ((x - previous_x).abs() > FIXED_POINT_TOLERANCE).any():
                    break
        return x.T
