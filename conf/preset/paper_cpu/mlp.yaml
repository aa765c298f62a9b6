# @package _global_
# The paper's loss, patches and optimizer, with a smaller network and batch, fewer steps, and no fitted field.
defaults: [/preset/paper/mlp, _self_]

steps: 600
fit_first: false
model: {width: 64, depth: 4}
data: {surface: 16, far: 16, pool: 3000, sampler: mesh}
trainer: {threads: auto}
