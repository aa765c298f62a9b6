# @package _global_
# Figure 13: the four distributions of a patch's vertices.
defaults:
  - override /preset: paper_cpu

task_shapes: [isotropic.ply, rest.ply]
name: figure13
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: mlp
      data.distribution: uniform,normal,linear,normal_radius
      task: ${tasks_in:${tasks},1}
