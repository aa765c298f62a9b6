"""The NICE-style coupling network of Figure 15, which has a closed-form inverse and det J = 1 everywhere."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from iarap.geometry.patches.level_sets import TensorFunction
from iarap.models.layers import (
    Depth,
    FourierFeatures,
    LayerCount,
    MapArchitecture,
    OctaveCount,
    Width,
    apply_weight_norm,
    build_octave_frequencies,
    build_projected_mlps,
    initialize_mlp_matrices,
    initialize_weight_norm_gains,
)
from iarap.models.maps.base import Map

OUTPUT_SCALE = 0.03  # of the shear MLPs in the fast architecture


class _CouplingLayer(NamedTuple):
    """The functions of one layer. Both take points (3, N) in x, y, z coordinates."""

    shear_direction: Tensor  # (3, 1) the displacement per unit of the shear function's output
    axes: Tensor  # (3, 3) the layer's orthonormal basis as rows, with the focus axis first
    shear_function: TensorFunction  # returns (1, N), and depends only on the other two coordinates
    # Returns an angle and two offsets (3, N), and depends only on the focus coordinate.
    rigid_motion_function: TensorFunction | None


def _rotate_planar_vectors(angles: Tensor, vectors: Tensor) -> Tensor:
    """Rotate `vectors` (2, ...) by `angles` (1, ...), in radians."""
    cosines = angles.cos()
    sines = angles.sin()
    u, v = vectors.split(1)
    return torch.cat([cosines * u - sines * v, sines * u + cosines * v])


def _rotate_vectors_about_axis(axes: Tensor, angles: Tensor, vectors: Tensor) -> Tensor:
    """Rotate `vectors` (3, ...) by `angles` (1, ...) about the first row of the basis `axes` (3, 3)."""
    axial_part, planar_part = torch.tensordot(axes, vectors, 1).split([1, 2])
    rotated = torch.cat([axial_part, _rotate_planar_vectors(angles, planar_part)])
    return torch.tensordot(axes.T, rotated, 1)


def _build_basis_changes(layer_count: int, randomize: bool) -> Tensor:
    """Return the changes of basis (layer_count + 1, 3, 3) from x, y, z through each layer's basis and back.

    Each layer's basis is a cyclic permutation of the previous basis. With `randomize`, that of every third
    layer is a new random rotation instead.
    """
    bases = [torch.eye(3, dtype=torch.float64)]
    for layer in range(layer_count):
        if randomize and layer % 3 == 0:
            orthogonal = torch.linalg.qr(torch.randn(3, 3, dtype=torch.float64))[0]
            bases.append(orthogonal * orthogonal.det())
        elif layer == 0:
            bases.append(bases[0])
        else:
            bases.append(bases[-1].roll(-1, 0))
    stacked_bases = torch.stack(bases)
    return (stacked_bases.roll(-1, 0) @ stacked_bases.mT).float()


class InvertibleMap(Map, kind="invertible_map"):
    """A sequence of coupling layers. Each shears one coordinate, its focus, by a function of the other two.

    In the `paper` architecture, a layer then rotates and translates those two by a function of the focus.
    The `authors` architecture adds weight normalization to the hidden layers, and limits the MLP of that
    rigid motion to two hidden layers. The `fast` architecture has only shears, with a random basis for each
    group of three layers: three shears compose to a rotation, with fewer operations.
    """

    invertible = True
    changes: Tensor  # (layers + 1, 3, 3) the changes of basis between consecutive layers
    pair_encoding: FourierFeatures  # of the two coordinates other than the focus
    focus_encoding: FourierFeatures
    shifts: nn.ParameterList  # the stacked matrices of the shear MLPs

    def __init__(
        self,
        architecture: MapArchitecture = "fast",
        layers: LayerCount = 27,
        width: Width = 20,
        depth: Depth = 2,
        octaves: OctaveCount = 5,
    ) -> None:
        super().__init__()
        self.register_buffer("changes", _build_basis_changes(layers, randomize=architecture == "fast"))
        # A checkpoint's optimizer state follows the order in which the parameter lists are registered.
        self.turns = nn.ParameterList()  # the stacked matrices of the rigid-motion MLPs
        self.shift_gains = nn.ParameterList()  # for the weight normalization of `shifts`
        self.turn_gains = nn.ParameterList()  # for the weight normalization of `turns`
        if architecture == "fast":
            self.activation = "silu"
            self.output_scale = OUTPUT_SCALE
            self._initialize_fast_mlps(layers, width, depth, octaves)
        else:
            self.activation = "softplus"
            self.output_scale = 1.0
            self._initialize_paper_mlps(layers, width, depth, octaves, architecture == "authors")

    def _initialize_fast_mlps(self, layers: int, width: int, depth: int, octaves: int) -> None:
        axial_frequencies = build_octave_frequencies(2, octaves, math.pi)
        diagonal_frequencies = _rotate_planar_vectors(torch.tensor(math.pi / 4), axial_frequencies.T).T
        self.pair_encoding = FourierFeatures(torch.cat([axial_frequencies, diagonal_frequencies]), damping=1)
        layer_sizes = [self.pair_encoding.output_size, *[width] * depth, 1]
        self.shifts = initialize_mlp_matrices(layer_sizes, gain=3, batch_shape=[layers])

    def _initialize_paper_mlps(
        self, layers: int, width: int, depth: int, octaves: int, is_authors_variant: bool
    ) -> None:
        self.pair_encoding = FourierFeatures(build_octave_frequencies(2, octaves, 2 * math.pi), damping=0)
        self.focus_encoding = FourierFeatures(build_octave_frequencies(1, octaves, 2 * math.pi), damping=0)
        motion_depth = min(depth, 2) if is_authors_variant else depth
        shear_sizes = [self.pair_encoding.output_size, *[width] * depth, 1]
        motion_sizes = [self.focus_encoding.output_size, *[width] * motion_depth, 3]
        self.shifts = initialize_mlp_matrices(shear_sizes, gain=1, batch_shape=[layers])
        self.turns = initialize_mlp_matrices(motion_sizes, gain=1, batch_shape=[layers])
        hidden_shear_matrices = list(self.shifts)[:-1]
        hidden_motion_matrices = list(self.turns)[:-1]
        if is_authors_variant:
            for matrix in hidden_shear_matrices + hidden_motion_matrices:
                matrix.data.normal_(0, math.sqrt(2 / width))
                matrix.data[..., -1] = 0
        # The Fourier features start with zero weight.
        self.shifts[0].data[..., 2:-1] = 0
        self.turns[0].data[..., 1:-1] = 0
        if is_authors_variant:
            self.shift_gains = initialize_weight_norm_gains(hidden_shear_matrices)
            self.turn_gains = initialize_weight_norm_gains(hidden_motion_matrices)

    def _build_layers(self) -> list[_CouplingLayer]:
        """Return the layers with their current weights, in the order in which `forward` applies them."""
        bases = torch.stack(list(accumulate(self.changes[:-1], lambda basis, change: change @ basis)))
        focus_axes, planar_axes = bases.split([1, 2], 1)
        shear_matrices = apply_weight_norm(self.shifts, self.shift_gains)
        shears = build_projected_mlps(shear_matrices, self.pair_encoding, planar_axes, self.activation)
        motions: Sequence[TensorFunction | None] = [None] * len(bases)
        if self.turns:
            motion_matrices = apply_weight_norm(self.turns, self.turn_gains)
            motions = build_projected_mlps(motion_matrices, self.focus_encoding, focus_axes, self.activation)
        shear_directions = self.output_scale * focus_axes.mT
        return list(map(_CouplingLayer, shear_directions, bases, shears, motions, strict=True))

    def _apply_layers(self, points: Tensor) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """Return the images (N, 3) of `points`, and the basis (3, 3) and angles (1, N) of each rotation."""
        x = points.T.contiguous()
        rotations = []
        for layer in self._build_layers():
            x = x.addcmul(layer.shear_direction, layer.shear_function(x))
            if layer.rigid_motion_function:
                angles, offsets = layer.rigid_motion_function(x).split([1, 2])
                x = _rotate_vectors_about_axis(layer.axes, angles, x) + layer.axes[1:].T @ offsets
                rotations.append((layer.axes, angles))
        return x.T, rotations

    def forward(self, points: Tensor) -> Tensor:
        return self._apply_layers(points)[0]

    def forward_with_rotations(self, points: Tensor) -> tuple[Tensor, Tensor]:
        if not self.turns:
            raise NotImplementedError
        mapped_points, rotations = self._apply_layers(points)
        columns = torch.eye(3, device=points.device)[..., None].expand(3, 3, len(points))
        for axes, angles in rotations:
            columns = _rotate_vectors_about_axis(axes, angles, columns)
        return mapped_points, columns.permute(2, 0, 1)

    def inverse(self, points: Tensor) -> Tensor:
        x = points.T.contiguous()
        for layer in reversed(self._build_layers()):
            if layer.rigid_motion_function:
                angles, offsets = layer.rigid_motion_function(x).split([1, 2])
                x = _rotate_vectors_about_axis(layer.axes, -angles, x - layer.axes[1:].T @ offsets)
            x = x.addcmul(layer.shear_direction, layer.shear_function(x), value=-1)
        return x.T
