# Checks the monitored value after each epoch, which is trainer.measure_every steps.
early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: train/loss
  patience: 3
