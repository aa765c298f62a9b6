# @package _global_
# Error against time, compared with libigl's ARAP. For ARAP, `steps` counts iterations.
task_shapes: [isotropic.ply, rest.ply]
name: error_time
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: mlp,arap
      steps: 50,150,400,750
      task: ${tasks_in:${tasks}}
