# @package _global_
# Figure 12, top left: the patch radius, with Eq. 7 as printed and divided by the area.
defaults:
  - override /preset: paper_cpu

task_shapes: [isotropic.ply, rest.ply]
name: figure12_radius
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: mlp
      data.per_area: false,true
      data.radius: 0.003,0.03,0.3
      task: ${tasks_in:${tasks},1}
