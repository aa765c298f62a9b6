# @package _global_
# The morphing supplement's Figure 13: different initial weights. Requires shape and target.
defaults:
  - override /model: morph

name: morph_seeds
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2,3,4
