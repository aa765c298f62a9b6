# @package _global_
# The defaults are the paper's.
