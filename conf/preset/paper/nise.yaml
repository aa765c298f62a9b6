# @package _global_
defaults: [/preset/paper/morphing, _self_]

loss: {level_set: 10.0, off_surface: 1.0}
