# @package _global_
# The morphing supplement's Figures 6, 8 and 9: the level-set weight. Requires shape and target.
defaults:
  - override /model: morph

name: morph_level_set
loss: {flux: 0.0}   # The flux term would preserve the volume at any level-set weight.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      loss.level_set: 0.2,2,20,200,2000
