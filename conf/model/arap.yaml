# @package _global_
# A baseline: libigl's ARAP with spokes.
defaults: [/job/deform, _self_]

model: {_target_: iarap.solvers.classical.Arap}
data: null
loss: null
optimizer: null
