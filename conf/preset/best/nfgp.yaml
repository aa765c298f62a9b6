# @package _global_
defaults: [/preset/best/sdf@fit, _self_]

steps: 4000
trainer: {measure_every: 1000}
