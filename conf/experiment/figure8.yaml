# @package _global_
# Figure 8: time against the vertex count, which each subdivision multiplies by four.
task_shapes: [isotropic.ply, rest.ply]
name: figure8
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: mlp,arap
      subdivide: 0,1,2
      task: ${tasks_in:${tasks},1}
