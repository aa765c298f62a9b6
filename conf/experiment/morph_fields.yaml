# @package _global_
# NISE and INSD, to evaluate together with morph_eikonal or morph_level_set. Requires shape and target.
defaults:
  - override /model: morph

name: morph_fields
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: nise,insd
