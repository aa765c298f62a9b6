# @package _global_
# Figure 12, right: the patch density.
defaults:
  - override /preset: paper_cpu

task_shapes: [isotropic.ply, rest.ply]
name: figure12_density
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: mlp
      data.density: 10,30,100
      task: ${tasks_in:${tasks},1}
