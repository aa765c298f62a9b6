# @package _global_
defaults: [/preset/best/sdf@fit, _self_]

steps: 3500
model: {width: 96, depth: 4, octaves: 5}
data: {radius: 0.015, surface: 320, interior: 64, pool: 60000}
loss: {hardening: 0.1, area: 0.0, knee: 0.015, near: 0.005, far: 0.0003, local_volume: 0.002}
optimizer: {lr: 0.012}
trainer: {measure_every: 1000}
