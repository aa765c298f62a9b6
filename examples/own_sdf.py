"""Deform a custom SDF network, and evaluate the deformed field.

python examples/own_sdf.py
"""

import torch
from torch import nn

import iarap

# Replace this with your network. It is a small MLP that is fitted to a capsule along the x-axis.
torch.manual_seed(0)
network = nn.Sequential(
    nn.Linear(3, 48), nn.Softplus(20), nn.Linear(48, 48), nn.Softplus(20), nn.Linear(48, 1)
)
optimizer = torch.optim.Adam(network.parameters(), lr=0.005)
for _ in range(600):
    points = 2 * torch.rand(512, 3) - 1
    closest_axis_points = points.clamp(-0.6, 0.6) * torch.tensor([1, 0, 0])
    distances = (points - closest_axis_points).norm(dim=1) - 0.2
    loss = (network(points)[:, 0] - distances).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

field = iarap.CallableField(network, bounds=[[-1, -1, -1], [1, 1, 1]])
handles = [
    {"select": {"box": [[-1, -1, -1], [-0.6, 1, 1]]}},
    {"select": {"box": [[0.6, -1, -1], [1, 1, 1]]}, "translate": [-0.1, 0.4, 0]},
]
result = iarap.deform(field, handles, steps=200, resolution=96)
result.save("bent.ply")

# A stored file holds no code. So store only the map, and compose it with your network after loading.
iarap.save(result.map, "bend.safetensors")
deformed_field = iarap.DeformedField(field, iarap.load("bend.safetensors"))
tip = torch.tensor([[0.7, 0.4, 0.0]])
print("At the displaced tip, the field's value is", deformed_field(tip).item())
