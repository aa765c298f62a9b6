"""Motions: functions of normalized space and time whose zero set moves from the source to the target.

The learned motions are sine networks with explicit input derivatives, so that a training step needs only
one backward pass.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from iarap.geometry.grids import interpolate_grid, sample_distance_grid
from iarap.geometry.mesh.core import Mesh
from iarap.models.layers import Architecture, Depth, Width, apply_affine_layer
from iarap.models.serialization import Storable
from iarap.morphing.endpoints import MorphEndpoints, build_exact_sdf
from iarap.morphing.equations import append_time_coordinate, compute_adaptive_velocity, compute_curl
from iarap.settings import Injected, Range, Weight

# These two apply to the `fast` architecture.
OUTPUT_SCALE = 0.2  # multiplies the last layer
TIME_FREQUENCY = 2.0  # multiplies the time input; lower than the default spatial frequencies

FieldSnapshot = Callable[[Tensor], Tensor]  # a field at a fixed time: points (N, D) -> values (N,)
Frequency = Annotated[float, Range(0.1, 1000), "frequency of the sine activations"]


class _SineAndCosine(torch.autograd.Function):
    """Computes sin and cos, and reuses each as the other's derivative in the backward pass."""

    @staticmethod
    def forward(context: Any, angles: Tensor) -> tuple[Tensor, Tensor]:
        sines = angles.sin()
        cosines = angles.cos()
        context.save_for_backward(sines, cosines)
        return sines, cosines

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> Tensor:
        sines, cosines = context.saved_tensors
        sine_gradients, cosine_gradients = output_gradients
        return (sine_gradients * cosines).addcmul_(cosine_gradients, sines, value=-1)


class Siren(nn.Module):
    """An MLP with sine activations that maps events (N, D + 1) to outputs (output_count, N).

    Args:
        dimensions: The number of spatial dimensions D.
        output_count: The number of outputs.
        architecture: `paper` is Sitzmann's network, in which `frequency` multiplies every hidden layer.
            In `fast`, `frequency` is the maximum initial frequency of the first layer.
        width: The number of units in a hidden layer.
        depth: The number of hidden layers.
        frequency: See `architecture`.
    """

    input_scales: Tensor  # (D + 1, 1)

    def __init__(
        self, dimensions: int, output_count: int, architecture: str, width: int, depth: int, frequency: float
    ) -> None:
        super().__init__()
        input_count = dimensions + 1
        layer_sizes = [input_count, *[width] * depth, output_count]
        # The last column of each matrix is the bias.
        matrices = [
            torch.empty(fan_out, fan_in + 1).uniform_(-1, 1) for fan_in, fan_out in pairwise(layer_sizes)
        ]
        if architecture == "paper":
            input_scales = [1.0] * input_count
            self.layer_scales = [*[frequency] * depth, 1.0]
            init_bounds = [1 / input_count, *[math.sqrt(6 / width) / frequency] * depth]
        else:
            input_scales = [*[frequency] * dimensions, TIME_FREQUENCY]
            self.layer_scales = [*[1.0] * depth, OUTPUT_SCALE]
            init_bounds = [1.0, *[math.sqrt(3 / width)] * (depth - 1), 0.1 / math.sqrt(width)]
            matrices[0][:, -1] *= math.pi  # initial phases in [-pi, pi]
        self.matrices = nn.ParameterList(
            bound * matrix for bound, matrix in zip(init_bounds, matrices, strict=True)
        )
        self.register_buffer("input_scales", torch.tensor(input_scales)[:, None])

    def compute_layer_matrices(self) -> list[Tensor]:
        """Return the effective matrix (fan_out, fan_in + 1) of each layer, with the bias as last column."""
        return [
            matrix if scale == 1 else scale * matrix
            for scale, matrix in zip(self.layer_scales, self.matrices, strict=True)
        ]

    def forward(self, events: Tensor) -> Tensor:
        *hidden_matrices, output_matrix = self.compute_layer_matrices()
        features = events.T * self.input_scales
        for matrix in hidden_matrices:
            features = apply_affine_layer(matrix, features).sin()
        return apply_affine_layer(output_matrix, features)

    def _evaluate_layers(self, events: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Return the outputs at `events`, the layer weights, and the activation derivatives (width, N)."""
        layers = [matrix.split([matrix.shape[1] - 1, 1], 1) for matrix in self.compute_layer_matrices()]
        features = events.T * self.input_scales
        activation_derivatives = []
        for weight, bias in layers[:-1]:
            features, cosines = _SineAndCosine.apply(torch.addmm(bias, weight, features))
            activation_derivatives.append(cosines)
        output_weight, output_bias = layers[-1]
        outputs = torch.addmm(output_bias, output_weight, features)
        return outputs, [weight for weight, _ in layers], activation_derivatives

    def evaluate_with_gradient(self, events: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scalar output (N,) at `events` and its gradient (N, D + 1), in reverse mode."""
        outputs, weights, activation_derivatives = self._evaluate_layers(events)
        gradients = weights[-1].T
        for weight, derivative in zip(weights[-2::-1], activation_derivatives[::-1], strict=True):
            gradients = weight.T @ (gradients * derivative)
        return outputs[0], (gradients * self.input_scales).T

    def evaluate_with_jacobian(self, events: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs (C, N) at `events` and their spatial derivatives (D, C, N), in forward mode."""
        outputs, weights, activation_derivatives = self._evaluate_layers(events)
        tangents = (weights[0] * self.input_scales.T)[:, :-1, None]
        for weight, derivative in zip(weights[1:], activation_derivatives, strict=True):
            activated_tangents = (tangents * derivative[:, None]).flatten(1)
            tangents = (weight @ activated_tangents).unflatten(1, (-1, len(events)))
        return outputs, tangents.transpose(0, 1)


class Motion(Storable):
    """The base class of all morphing methods. Inputs and outputs are in normalized coordinates."""

    def build_snapshot(self, time: float, endpoints: MorphEndpoints) -> FieldSnapshot:
        """Return the field at `time`, which is negative inside the shape."""
        raise NotImplementedError


class MeshMotion(Motion):
    """A motion of the source solid's vertices. Its field is the signed distance to the advected mesh."""

    def advect_mesh(self, time: float, endpoints: MorphEndpoints) -> Mesh:
        """Return the source solid with its vertices at their positions at `time`."""
        raise NotImplementedError

    def build_snapshot(self, time: float, endpoints: MorphEndpoints) -> FieldSnapshot:
        sdf = build_exact_sdf(self.advect_mesh(time, endpoints))
        distances = sample_distance_grid(endpoints.grid, sdf)
        distance_grid = torch.from_numpy(distances[None]).to(endpoints.grid_bounds)
        return lambda points: interpolate_grid(distance_grid, endpoints.grid_bounds, points)[:, 0]


@dataclass(eq=False, repr=False)
class NetworkMotion(Motion, kind="network_motion"):
    """The field f(x, t) as one sine network."""

    dimensions: Injected[int] = 3
    architecture: Architecture = "fast"
    width: Width = 56
    depth: Depth = 4
    frequency: Frequency = 6.0

    def __post_init__(self) -> None:
        self.network = self.build_network(self.architecture, self.width, self.depth, self.frequency)

    def build_network(self, *hyperparameters: Any) -> Siren:
        """Build the network from `hyperparameters`: its architecture, width, depth and frequency."""
        return Siren(self.dimensions, 1, *hyperparameters)

    def build_snapshot(self, time: float, endpoints: MorphEndpoints) -> FieldSnapshot:
        return lambda points: self.network(append_time_coordinate(points, time))[0]

    def evaluate_with_gradient(self, events: Tensor, endpoints: MorphEndpoints) -> tuple[Tensor, Tensor]:
        """Return f (N,) and its gradient (N, D + 1) at `events` (N, D + 1).

        Both are differentiable with respect to the weights.
        """
        return self.network.evaluate_with_gradient(events)


@dataclass(eq=False, repr=False)
class FreeFlowMotion(NetworkMotion, kind="free_flow_motion"):
    """The networks of INSD: f, and a second network `flow` that outputs an unconstrained velocity."""

    flow_width: Width = 48
    flow_depth: Depth = 3
    flow_frequency: Frequency = 4.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.flow = Siren(
            self.dimensions,
            self.count_flow_outputs(),
            self.architecture,
            self.flow_width,
            self.flow_depth,
            self.flow_frequency,
        )

    def count_flow_outputs(self) -> int:
        return self.dimensions

    def compute_surface_velocity(self, events: Tensor) -> Tensor:
        """Compute V (N, D) at `events` (N, D + 1) that lie on the surface."""
        return self.flow(events).T


@dataclass(eq=False, repr=False)
class FlowMotion(FreeFlowMotion, kind="flow_motion"):
    """The networks of the paper: f, and the potentials (D, u) of the velocity that advects it."""

    adaptivity: Annotated[Weight, "coefficient a of the divergence weight beta(f) = 1 - exp(-a f^2)"] = 30.0

    def count_flow_outputs(self) -> int:
        return 4 if self.dimensions == 3 else 2

    def compute_velocity(self, events: Tensor, values: Tensor) -> Tensor:
        """Compute V (N, D) at `events` (N, D + 1), given the `values` (N,) of f at them."""
        _, jacobian = self.flow.evaluate_with_jacobian(events)
        return compute_adaptive_velocity(jacobian, values, self.adaptivity)

    def compute_surface_velocity(self, events: Tensor) -> Tensor:
        """Compute curl D (N, D) at `events` (N, D + 1), which equals V on the surface."""
        _, jacobian = self.flow.evaluate_with_jacobian(events)
        return compute_curl(jacobian)
