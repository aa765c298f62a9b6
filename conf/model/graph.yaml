# @package _global_
# The default for meshes: a skeleton, and a graph of affine maps that follows the surface.
# It needs no Trainer.
defaults: [/job/deform, _self_]

steps: 100
model: {_target_: iarap.solvers.graph_solver.GraphSolver}
loss: null
optimizer: null
