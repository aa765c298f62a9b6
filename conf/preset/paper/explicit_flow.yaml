# @package _global_
defaults: [/preset/paper/morphing, _self_]
