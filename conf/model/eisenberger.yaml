# @package _global_
# A morphing baseline: the first mesh flows along one divergence-free field.
# `steps` is the number of correspondence updates.
defaults: [/job/morph, _self_]

steps: 20
model:
  _target_: iarap.morphing.baselines.eisenberger.EisenbergerMotion
  prior: 10.0
  first_blur: 0.05
  frequencies: 6
  two_way: true
data: null
loss: null
optimizer: null
