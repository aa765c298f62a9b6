# @package _global_
# The morphing supplement's Figure 4: noisy scans of both shapes. Requires shape and target.
defaults:
  - override /model: morph

name: morph_noise
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      study.noise: 0,0.1,0.5,1,10
