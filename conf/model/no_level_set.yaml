# @package _global_
# A morphing baseline: only the endpoint terms and the eikonal term.
# In each baseline, the learning rate and the loss weights come from benchmarks/morph_tuning.py.
defaults: [/job/morph, _self_]

steps: 2000
model: {_target_: iarap.morphing.motions.NetworkMotion}
loss: {_target_: iarap.morphing.losses.MorphLoss, eikonal: 10.0, normals: 2.0}
optimizer: {lr: 0.03}
data: {interior: 0}
