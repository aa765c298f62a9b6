# @package _global_
# The patch study, without training: samples and writes patches, and compares them with marching cubes.
defaults: [/job/patches, _self_]

data: {density: 30, distribution: uniform, projections: 5, retries: 0}
loss: null
optimizer: null
