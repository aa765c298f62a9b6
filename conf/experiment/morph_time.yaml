# @package _global_
# The morphing supplement's Figure 15: equal CPU time, without offset or detail. Requires shape and target.
defaults:
  - override /model: morph

name: morph_time
steps: 1000000   # The time limit ends the training.
study: {seconds: 15.0}
trainer: {threads: 1}
morph: {correct: false, detail: false}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: morph,nise,insd
