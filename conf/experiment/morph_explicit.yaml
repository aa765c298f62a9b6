# @package _global_
# The morphing supplement's Figure 12: comparison with Eisenberger's method.
# Requires shape and target, of the same genus.
defaults:
  - override /model: morph

name: morph_explicit
morph: {correct: false, detail: false}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: morph,eisenberger
