# @package _global_
# The paper's method, scaled down for a CPU. See paper_cpu/MODEL.yaml.
