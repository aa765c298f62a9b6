# @package _global_
# Figure 12, bottom left: the error of patches as a function of their radius and density.
task_shapes: [field.pt, field.safetensors, rest.ply]
match_cubes: false
name: figure12
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: patches
      data.radius: 0.003,0.01,0.03,0.1,0.3
      data.density: 10,30,60,100
      task: ${tasks_in:${tasks},1}
