# For W&B's own agents: `wandb sweep wandb_sweep.yaml`, then `wandb agent ID` once for each GPU.
program: train.py
project: iarap
method: grid
metric: {name: result/angle, goal: minimize}
parameters:
  data.radius: {values: [0.01, 0.03, 0.1]}
  data.density: {values: [5, 30, 100]}
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - shape=demo/figure.ply
  - handles=demo/handles.yaml
  - model=mlp
  - logger=wandb
  - ${args_no_hyphens}
