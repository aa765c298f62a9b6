# @package _global_
# A morphing baseline: LipMLP, which is fitted at the endpoints only, under a learned Lipschitz bound.
defaults: [no_level_set, _self_]

model: {_target_: iarap.morphing.baselines.neural.LipschitzMotion}
loss: {_target_: iarap.morphing.baselines.neural.LipschitzLoss, eikonal: 0.0, lipschitz: 1.0e-6, normals: 20.0}
optimizer: {lr: 0.01}
