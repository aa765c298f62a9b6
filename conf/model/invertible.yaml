# @package _global_
# A map with a closed-form inverse, which preserves volume exactly and can deform a field.
defaults: [mlp, _self_]

steps: 500
model: {_target_: iarap.models.maps.invertible.InvertibleMap}
data: {surface: 128, near: 8, far: 2, interior: 0, guide: 192, pool: 6000}
# This map is stiffer than the MLP, so it needs lower loss weights.
loss: {handle: 20.0, tolerance: 0.0008, hardening: 0.2, normal: 0.002, near: 0.005, area: 0.01}
optimizer: {lr: 0.03}
