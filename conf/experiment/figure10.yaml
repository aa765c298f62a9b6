# @package _global_
# Figure 10: the error of patches compared with marching cubes, at equal edge length and vertex count.
task_shapes: [field.pt, field.safetensors, rest.ply]
data: {sampler: rejection}
name: figure10
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: patches
      data.distribution: uniform,linear
      data.resolution: 32,64,128,256
      task: ${tasks_in:${tasks},1}
