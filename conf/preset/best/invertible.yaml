# @package _global_
defaults: [/preset/best/sdf@fit, _self_]

steps: 2500
model: {layers: 36, width: 32}
data: {surface: 256, pool: 30000}
optimizer: {lr: 0.012}
trainer: {measure_every: 1000}
