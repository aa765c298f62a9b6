# @package _global_
# Table 1: every method on meshes. All use the remeshed copy if it exists, since classical ARAP needs it.
task_shapes: [isotropic.ply, rest.ply]
name: table1
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: graph,mlp,nfgp,arap,elastic,sr_arap
      task: ${tasks_in:${tasks}}
