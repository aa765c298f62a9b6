# @package _global_
# A morphing baseline: f(x, t) = g0(x + t phi(x, t)).
defaults: [no_level_set, _self_]

model: {_target_: iarap.morphing.baselines.neural.ExplicitFlowMotion}
loss: {eikonal: 0.0, normals: 20.0}
optimizer: {lr: 0.01}
