# @package _global_
defaults: [/preset/paper/morphing, _self_]

model: {flow_width: 128, flow_depth: 6, flow_frequency: 60.0}
loss: {level_set: 10000.0, off_surface: 1.0, smoothness: 10.0, divergence: 10.0}
