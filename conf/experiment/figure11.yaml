# @package _global_
# Figure 11: marching cubes instead of patches, on the zero level set or on several level sets.
defaults:
  - override /preset: paper_cpu

task_shapes: [isotropic.ply, rest.ply]
name: figure11
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: mlp
      +discretisation: patches,cubes_128,cubes_256,cubes_128_levels
      task: ${tasks_in:${tasks},1}
