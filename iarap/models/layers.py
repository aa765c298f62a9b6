"""Fourier features and multilayer perceptrons (MLPs), from which fields and maps are built.

Activations have the shape (features, N), for N points. A layer is one matrix (outputs, inputs + 1) whose last
column is the bias, so that the SOAP optimizer preconditions the bias too.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise, zip_longest
from typing import Annotated, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from iarap.geometry.patches.level_sets import TensorFunction
from iarap.settings import Range

Architecture = Annotated[Literal["fast", "paper"], "network architecture: tuned, or as in the paper"]
MapArchitecture = Annotated[
    Literal["fast", "paper", "authors"],
    "network architecture: tuned, as in the paper, or as in its authors' code",
]
Width = Annotated[int, Range(2, 1024), "number of units in a hidden layer"]
Depth = Annotated[int, Range(1, 16), "number of hidden layers"]
LayerCount = Annotated[int, Range(1, 48), "number of invertible layers, each with a separate MLP"]
OctaveCount = Annotated[int, Range(1, 16), "number of octaves of the Fourier features"]

SOFTPLUS_BETA = 100
# Clamping the input changes the output by at most 2e-11, and avoids slow arithmetic on denormal numbers.
SOFTPLUS_MIN_INPUT = -0.2
GEOMETRIC_INIT_RADIUS = 0.5  # of the sphere, in normalized coordinates


def apply_softplus(x: Tensor) -> Tensor:
    """Return log(1 + exp(beta x)) / beta elementwise, with beta = `SOFTPLUS_BETA`."""
    clamped = functional.threshold(x, SOFTPLUS_MIN_INPUT, SOFTPLUS_MIN_INPUT)
    return functional.softplus(clamped, beta=SOFTPLUS_BETA)


ACTIVATIONS: dict[str, TensorFunction] = {
    "silu": functional.silu,
    "softplus": apply_softplus,
    "elu": functional.elu,
}


def build_octave_frequencies(dimensions: int, octaves: int, lowest_frequency: float) -> Tensor:
    """Return axis-aligned frequency vectors (dimensions * octaves, dimensions).

    Row `axis * octaves + k` points along `axis`, and has the norm `lowest_frequency * 2**k`.
    """
    norms = lowest_frequency * 2.0 ** torch.arange(octaves)[:, None]
    return torch.kron(torch.eye(dimensions), norms)


class FourierFeatures(nn.Module):
    """Encodes points (D, N) as features (D + 2 K, N): the input, then K sines, then K cosines.

    Args:
        frequencies: (K, D) angular frequency vectors.
        damping: A feature's amplitude is (lowest frequency / its frequency) ** damping.
    """

    frequencies: Tensor  # (2 K, D)
    phases: Tensor  # (2 K, 1) 0 for a sine, and pi / 2 for a cosine
    amplitudes: Tensor  # (2 K, 1)

    def __init__(self, frequencies: Tensor, damping: float) -> None:
        super().__init__()
        frequency_count, dimensions = frequencies.shape
        self.output_size = dimensions + 2 * frequency_count
        norms = frequencies.norm(dim=1, keepdim=True)
        phases = torch.cat([torch.zeros_like(norms), torch.full_like(norms, math.pi / 2)])
        self.register_buffer("frequencies", frequencies.repeat(2, 1))
        self.register_buffer("phases", phases)
        self.register_buffer("amplitudes", (norms.min() / norms).repeat(2, 1) ** damping)

    def forward(self, x: Tensor) -> Tensor:
        sinusoids = torch.addmm(self.phases, self.frequencies, x).sin() * self.amplitudes
        return torch.cat([x, sinusoids])


def apply_affine_layer(matrix: Tensor, x: Tensor) -> Tensor:
    """Return W x + b (outputs, N), for `matrix` = [W, b] (outputs, inputs + 1) and `x` (inputs, N)."""
    weight, bias = matrix.split([len(x), 1], 1)
    return torch.addmm(bias, weight, x)


def evaluate_mlp(
    matrices: Sequence[Tensor], x: Tensor, activation: str, skip_layer: int | None = None
) -> Tensor:
    """Return the outputs (outputs, N) of the MLP with the weights `matrices`, for the input `x`.

    Args:
        matrices: One matrix (outputs, inputs + 1) for each layer.
        x: (inputs, N) the input.
        activation: A key of `ACTIVATIONS`. The last layer has no activation.
        skip_layer: The index of the layer whose input is `x` concatenated with the hidden vector.
    """
    hidden = apply_affine_layer(matrices[0], x)
    for layer, matrix in enumerate(matrices[1:], 1):
        hidden = ACTIVATIONS[activation](hidden)
        if layer == skip_layer:
            hidden = torch.cat([x, hidden])
        hidden = apply_affine_layer(matrix, hidden)
    return hidden


def build_projected_mlps(
    matrix_stacks: Iterable[Tensor], encoding: FourierFeatures, projections: Tensor, activation: str
) -> list[TensorFunction]:
    """Return L functions x -> MLP_i(encoding(projections[i] @ x)), each from (3, N) to (outputs, N).

    The projections and the encoding's amplitudes are multiplied into all first layers in one batch, which
    halves the number of operations per MLP.

    Args:
        matrix_stacks: For each layer, the matrices (L, outputs, inputs + 1) of all MLPs.
        encoding: Fourier features of D coordinates.
        projections: (L, D, 3).
        activation: A key of `ACTIVATIONS`.
    """

    def build_mlp(
        frequencies: Tensor,
        linear_weight: Tensor,
        fourier_weight: Tensor,
        first_bias: Tensor,
        *weights_and_biases: Tensor,
    ) -> TensorFunction:
        def evaluate_points(x: Tensor) -> Tensor:
            hidden = first_bias.addmm(linear_weight, x)
            hidden = hidden.addmm(fourier_weight, encoding.phases.addmm(frequencies, x).sin())
            for weight, bias in zip(weights_and_biases[::2], weights_and_biases[1::2], strict=True):
                hidden = bias.addmm(weight, ACTIVATIONS[activation](hidden))
            return hidden

        return evaluate_points

    first_stack, *later_stacks = matrix_stacks
    column_counts = [projections.shape[1], len(encoding.phases), 1]
    linear_weights, fourier_weights, first_biases = first_stack.split(column_counts, 2)
    stacked_arguments = [
        encoding.frequencies @ projections,
        linear_weights @ projections,
        fourier_weights * encoding.amplitudes.T,
        first_biases,
    ]
    for stack in later_stacks:
        stacked_arguments.extend(stack.split([stack.shape[2] - 1, 1], 2))
    return [build_mlp(*arguments) for arguments in zip(*stacked_arguments, strict=True)]


def initialize_mlp_matrices(
    layer_sizes: Sequence[int], gain: float, skip_layer: int | None = None, batch_shape: Sequence[int] = ()
) -> nn.ParameterList:
    """Return one matrix (*batch_shape, outputs, inputs + 1) for each layer. The last matrix is zero.

    Args:
        layer_sizes: The sizes of the input, of each hidden layer and of the output.
        gain: The entries are uniform in [-gain, gain] / sqrt(inputs).
        skip_layer: As for `evaluate_mlp`.
        batch_shape: The leading dimensions, for a stack of MLPs.
    """
    matrices = []
    for layer, (input_size, output_size) in enumerate(pairwise(layer_sizes)):
        if layer == skip_layer:
            input_size += layer_sizes[0]
        matrix = torch.empty(*batch_shape, output_size, input_size + 1).uniform_(-gain, gain)
        matrices.append(matrix / math.sqrt(input_size))
    matrices[-1].zero_()
    return nn.ParameterList(matrices)


def initialize_weight_norm_gains(matrices: Iterable[Tensor]) -> nn.ParameterList:
    """Return the gains (..., outputs, 1) with which `apply_weight_norm` leaves `matrices` unchanged."""
    return nn.ParameterList(matrix.detach()[..., :-1].norm(dim=-1, keepdim=True) for matrix in matrices)


def apply_weight_norm(matrices: Iterable[Tensor], gains: Iterable[Tensor]) -> list[Tensor]:
    """Return `matrices` with each row of weights scaled to the norm in `gains`. Biases are unchanged.

    Args:
        matrices: Each is (..., outputs, inputs + 1).
        gains: Each is (..., outputs, 1). The matrices after the last gain are not normalized.
    """
    normalized_matrices = []
    for matrix, gain in zip_longest(matrices, gains):
        if gain is None:
            normalized_matrices.append(matrix)
        else:
            weight = gain * functional.normalize(matrix[..., :-1], dim=-1)
            normalized_matrices.append(torch.cat([weight, matrix[..., -1:]], -1))
    return normalized_matrices


class Mlp(nn.Module):
    """An MLP from (input_size, N) to (output_size, N), with `depth` hidden layers of `width` units.

    Its initial output is zero. `activation` is a key of `ACTIVATIONS`, and `gain` scales the initial weights.
    """

    def __init__(
        self, input_size: int, width: int, depth: int, output_size: int, activation: str, gain: float
    ) -> None:
        super().__init__()
        self.activation = activation
        self.matrices = initialize_mlp_matrices([input_size, *[width] * depth, output_size], gain)

    def forward(self, x: Tensor) -> Tensor:
        return evaluate_mlp(list(self.matrices), x, self.activation)


class PaperMlp(nn.Module):
    """The MLP of Appendix B: softplus, weight normalization, and a skip connection to the middle layer.

    Args:
        input_size, width, depth, output_size: As for `Mlp`. The first three inputs are a point's coordinates.
        geometric_init: Initialize the output to approximately a sphere's SDF (Gropp et al. 2020), not zero.
        unnormalized_last_layer: Omit the weight normalization of the last layer.
    """

    def __init__(
        self,
        input_size: int,
        width: int,
        depth: int,
        output_size: int,
        geometric_init: bool,
        unnormalized_last_layer: bool = False,
    ) -> None:
        super().__init__()
        self.skip_layer = (depth + 1) // 2
        layer_sizes = [input_size, *[width] * depth, output_size]
        self.matrices = initialize_mlp_matrices(layer_sizes, gain=0, skip_layer=self.skip_layer)
        matrices = list(self.matrices)
        with torch.no_grad():
            for layer, matrix in enumerate(matrices):
                variance = (1 if layer == self.skip_layer else 2) / width
                matrix[:, :-1].normal_(0, math.sqrt(variance))
                if layer in (0, self.skip_layer):
                    matrix[:, 3:input_size] = 0  # the Fourier features start with zero weight
            if geometric_init:
                matrices[-1][:, :-1].normal_(math.sqrt(math.pi / width), 1e-4)
                matrices[-1][:, -1] = -GEOMETRIC_INIT_RADIUS
            self.gains = initialize_weight_norm_gains(matrices[:-1] if unnormalized_last_layer else matrices)
            if not geometric_init:
                output_factor = matrices[-1] if unnormalized_last_layer else self.gains[-1]
                output_factor.mul_(0)

    def forward(self, x: Tensor) -> Tensor:
        return evaluate_mlp(apply_weight_norm(self.matrices, self.gains), x, "softplus", self.skip_layer)
