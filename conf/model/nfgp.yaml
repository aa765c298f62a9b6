# @package _global_
# A baseline: NFGP (Yang et al. 2021).
defaults: [/job/deform, _self_]

steps: 500
model:
  _target_: iarap.models.maps.residual.ResidualMap
  layers: 8
  width: 48
  depth: 2
  octaves: 5
  norms: unit
  sharpness: 200.0
data: {density: 1, surface: 160, near: 0, far: 0, interior: 0, pool: 20000}
loss: {_target_: iarap.training.losses.nfgp.NfgpLoss, bend: 0.00001, handle: 50.0, tolerance: 0.0008}
optimizer: {lr: 0.05}
