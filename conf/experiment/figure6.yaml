# @package _global_
# Figure 6: loss curves, separately for pinned and moving handles.
trainer: {log_every: 5}
name: figure6
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: mlp
      task: ${tasks_in:${tasks},1}
