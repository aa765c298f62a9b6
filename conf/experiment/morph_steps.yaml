# @package _global_
# The morphing supplement's Figure 14: shorter training, without offset or detail. Requires shape and target.
defaults:
  - override /model: morph

name: morph_steps
morph: {correct: false, detail: false}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      steps: 125,250,500,1000,2000
