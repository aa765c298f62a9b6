# @package _global_
# The morphing supplement's Figures 5 and 7: the eikonal weight. Requires shape and target.
defaults:
  - override /model: morph

name: morph_eikonal
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      loss.eikonal: 0,1,10,100,1000
