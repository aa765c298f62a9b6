# @package _global_
# The settings common to both maps. docs/papers.md converts the paper's weights into these.
defaults: [/preset/paper/sdf@fit, _self_]

steps: 1000
rigid_start: false
fit_first: true
data:
  radius: 0.03
  density: 30
  distribution: uniform
  projections: 5
  retries: 0
  surface: 1000
  near: 0
  far: 1000
  interior: 0
  guide: 0
  pool: 0
  sampler: rejection
loss:
  handle: 667.0
  ramp: 0.0
  tolerance: null
  knee: null
  rotations: predicted
  normal: 0.0
  area: 0.0
  far: 1.0
optimizer: {name: adam, lr: 0.001, betas: [0.9, 0.999], warmup: 0, decay: 0.0}
trainer: {threads: null}
