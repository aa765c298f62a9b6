# @package _global_
# A baseline: smooth-rotation ARAP.
defaults: [arap, _self_]

model: {_target_: iarap.solvers.classical.SmoothRotationArap}
