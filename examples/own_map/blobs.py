"""A custom map and a custom loss term in a sweep. conf/model/blobs.yaml selects them.

    iarap demo
    export PYTHONPATH=examples/own_map
    iarap train -m --config-dir examples/own_map/conf shape=demo/figure.ply handles=demo/handles.yaml \
        name=blobs model=blobs model.count=100,400 loss.stay.weight=0,0.01
    iarap evaluate runs/blobs -o runs/blobs/report
"""

from typing import Annotated

import torch

import iarap


class BlobMap(iarap.Map, kind="blob_map"):  # a map with a kind is stored in each run directory
    """A blend of affine displacements, weighted by normalized Gaussian kernels ("blobs")."""

    def __init__(
        self,
        count: Annotated[int, iarap.Range(1, 10_000), "number of blobs"] = 200,
        size: Annotated[float, iarap.Range(0.01, 1), "standard deviation of a blob"] = 0.15,
    ):
        super().__init__()
        self.size = size
        self.centres = torch.nn.Buffer(1.8 * torch.rand(count, 3) - 0.9)
        self.motions = torch.nn.Parameter(torch.zeros(count, 12))  # a 4 x 3 affine matrix for each blob

    def forward(self, points):
        """Return the images (N, 3) of the normalized `points` (N, 3)."""
        # The term |point|^2 is omitted, because it cancels in the softmax.
        squared_distances = self.centres.square().sum(1) - 2 * points @ self.centres.T
        weights = (-squared_distances / (2 * self.size**2)).softmax(1)
        matrices = (weights @ self.motions).view(-1, 4, 3)
        return points + (points[..., None] * matrices[:, :3]).sum(1) + matrices[:, 3]


def compute_displacement_penalty(network, batch):
    """Return a loss term: the mean squared displacement of the patch centers."""
    centers = batch.patches.centres
    return (network(centers) - centers).square().sum(1).mean()
