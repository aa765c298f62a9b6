# @package _global_
defaults: [paper/morphing, _self_]
