# @package _global_
# A morph between two meshes with the same faces, in which each vertex moves to its counterpart.
defaults: [/job/morph, _self_]

steps: 500
model: {_target_: iarap.models.maps.paths.PathNetwork}
loss: {_target_: iarap.training.interpolation.InterpolationLoss}
optimizer: {lr: 0.025, betas: [0.9, 0.95], warmup: 20, decay: 0.5}
data: null
morph: {correct: true}
