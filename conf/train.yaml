# `iarap train --help model=NAME` lists a model's settings. Each is declared in the class that uses it.
defaults:
  - _self_
  - shared
  - trainer: default
  - logger: csv
  - callbacks: null
  - model: auto
  - preset: default
  - optional preset@_global_: ${preset}/${model}
  - sweep: local
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null
  run: {dir: .}
  sweep: {dir: "runs/${name}", subdir: .}
  job: {name: iarap, chdir: false}
