# @package _global_
# Table 2: the methods that give a deformed field. The classical rows are those of Table 1.
task_shapes: [field.pt, field.safetensors, rest.ply]
name: table2
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: invertible,nfgp
      task: ${tasks_in:${tasks}}
