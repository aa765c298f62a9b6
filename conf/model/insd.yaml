# @package _global_
# A morphing baseline: INSD, with or without landmarks.
defaults: [no_level_set, _self_]

model: {_target_: iarap.morphing.motions.FreeFlowMotion}
loss:
  _target_: iarap.morphing.baselines.neural.InsdLoss
  eikonal: 0.0
  normals: 20.0
  level_set: 60.0
  divergence: 2.0
  smoothness: 0.02
optimizer: {lr: 0.03}
