# @package _global_
# The paper's map: one network predicts a rotation and a translation for each point.
defaults: [/job/deform, _self_]

steps: 750
model: {_target_: iarap.models.maps.mlp.MlpMap}
loss: {_target_: iarap.training.losses.arap.ArapLoss}
