# @package _global_
defaults: [/preset/paper/deformation, _self_]

model: {architecture: authors, layers: 6, width: 128, depth: 4, octaves: 6}
loss: {arap: 90.0}
