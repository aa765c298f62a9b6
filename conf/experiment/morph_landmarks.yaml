# @package _global_
# The morphing supplement's Figure 11: sparse and dense landmarks.
# Requires shape, target, and a file of at least 128 landmarks.
defaults:
  - override /model: morph

name: morph_landmarks
morph: {correct: false}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: morph,insd
      study.landmarks: 8,128
