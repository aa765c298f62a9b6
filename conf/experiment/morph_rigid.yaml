# @package _global_
# The morphing supplement's Figure 3: a shape morphed to itself, and to a rotated copy. Requires shape.
defaults:
  - override /model: morph

name: morph_rigid
target: ${shape}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      study.turn: 0,90
