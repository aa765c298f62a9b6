# @package _global_
# Figure 7: a self-intersecting pose, which no invertible map can represent. Specify such a task.
task_shapes: [isotropic.ply, rest.ply]
name: figure7
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: mlp,arap,invertible,nfgp
      task: ${tasks_in:${tasks},1}
