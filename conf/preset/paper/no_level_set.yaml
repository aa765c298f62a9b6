# @package _global_
defaults: [/preset/paper/morphing, _self_]

loss: {eikonal: 1.0}
