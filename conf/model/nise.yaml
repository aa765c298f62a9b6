# @package _global_
# A morphing baseline: NISE, whose level sets move along their normals toward the target shape.
defaults: [no_level_set, _self_]

loss: {_target_: iarap.morphing.baselines.neural.NiseLoss, eikonal: 0.0, level_set: 100.0, normals: 20.0}
optimizer: {lr: 0.03}
