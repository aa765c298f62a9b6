# @package _global_
# The morphing supplement's Figures 10 and 16: every method, without the offset. Requires shape and target.
defaults:
  - override /model: morph

name: morph_baselines
morph: {correct: false}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: morph,no_level_set,explicit_flow,nise,insd,lipmlp,transport,eisenberger
