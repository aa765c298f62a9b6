# @package _global_
# A morphing baseline: optimal transport between the interiors. `steps` counts Sinkhorn iterations.
defaults: [/job/morph, _self_]

steps: 500
model: {_target_: iarap.morphing.baselines.transport.TransportMotion}
data: null
loss: null
optimizer: null
