# @package _global_
defaults: [/preset/paper/sdf@fit, _self_]

steps: 100000
rigid_start: false
fit_first: true
model: {layers: 6, width: 256, depth: 2, octaves: 5, sharpness: 1.0}
data: {surface: 5000, pool: 1000000}
loss: {stretch: 0.1, bend: 0.001, handle: 100.0, slack: 0.0001, ramp: 0.0, tolerance: null}
optimizer: {name: adam, lr: 0.0001, betas: [0.9, 0.999], warmup: 0, decay: 0.0}
trainer: {threads: null, measure_every: 5000, checkpoint_seconds: 30}
