format_version: 2
job: deform
preset_name: default
inputs: a0f30811e5e04ae6
steps: 8
model:
  name: mlp
  architecture: fast
  width: 4
  depth: 1
  octaves: 1
loss:
  handle: 30.0
  ramp: 0.4
  tolerance: 0.0006
  boost_every: 20
  arap: 0.1
  knee: 0.025
  hardening: 0.25
  rotations: fitted
  normal: 0.004
  normal_length: 0.03
  near: 0.008
  far: 0.001
  area: 0.005
  tension_rate: 0.02
  volume: 0.7
  pressure_rate: 0.01
  local_volume: 0.005
optimizer:
  name: soap
  lr: 0.025
  betas:
  - 0.9
  - 0.95
  warmup: 20
  decay: 0.5
  halvings: []
shape: box.obj
handles: handles.yaml
target: null
landmarks: null
tasks: null
task: null
task_shapes:
- rest.ply
- field.pt
- field.safetensors
out: null
run: finished.run
resume: false
name: null
seed: 0
trainer:
  accelerator: auto
  devices: 1
  gpu: 0
  threads: auto
  log_every: 2
  measure_every: 3
  checkpoint_seconds: 0
data:
  radius: 0.03
  density: 4
  distribution: linear
  projections: 2
  surface: 192
  near: 16
  far: 4
  interior: 48
  spread:
  - 0.05
  pool: 300
  sampler: mesh
  threshold: 0.01
  discretisation: patches
  resolution: 128
  levels: []
rigid_start: true
fit_first: false
resolution: 256
subdivide: 0
animation:
  steps: 400
  model:
    width: 64
    depth: 3
    octaves: 4
  loss:
    knee: 0.025
    pinned: 3000.0
    turn: 0.01
    bend: 0.01
  optimizer:
    name: soap
    lr: 0.025
    betas:
    - 0.9
    - 0.95
    warmup: 20
    decay: 0.5
    halvings: []
  frames: null
