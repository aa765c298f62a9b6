# @package _global_
# The settings of the paper that introduced each model. See paper/MODEL.yaml.
