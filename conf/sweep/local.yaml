# @package _global_
# Runs one job at a time on each GPU or, if there is none, on each CPU core.
defaults:
  - override /hydra/launcher: joblib

hydra:
  launcher:
    batch_size: 1
