# @package _global_
# The defaults of each model.
