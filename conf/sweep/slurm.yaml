# @package _global_
# Submits each job to Slurm. Add hydra.launcher.gpus_per_node=1 and hydra.launcher.partition=NAME as needed.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    cpus_per_task: 2
    timeout_min: 60
    array_parallelism: 64
