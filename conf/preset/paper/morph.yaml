# @package _global_
defaults: [/preset/paper/morphing, _self_]

model: {flow_width: 128, flow_depth: 6, flow_frequency: 60.0, adaptivity: 0.5}
loss:
  eikonal: 1.0
  level_set: 10000.0
  off_surface: 1.0
  normalise: false
  flux: 0.0
  kinetic: 0.0
  stretching: 0.0
  sketch: 0.0
