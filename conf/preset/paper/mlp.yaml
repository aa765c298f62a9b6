# @package _global_
defaults: [/preset/paper/deformation, _self_]

model: {architecture: authors, width: 256, depth: 7, octaves: 6}
loss: {arap: 0.9}
