# @package _global_
steps: 300
model: {cells: 12000, tolerance: 0.0005}
