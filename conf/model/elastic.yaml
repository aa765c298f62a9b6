# @package _global_
# A baseline: libigl's ARAP with spokes and rims.
defaults: [arap, _self_]

model: {_target_: iarap.solvers.classical.Elastic}
