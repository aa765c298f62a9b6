# @package _global_
# Volume-preserving morphing.
defaults: [/job/morph, _self_]

steps: 2000
model: {_target_: iarap.morphing.motions.FlowMotion}
loss: {_target_: iarap.morphing.losses.LevelSetLoss}
morph: {detail: true, correct: true}
