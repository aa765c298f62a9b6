# Logs the learning rate of every parameter group; train/lr has only the first. Needs a logger other than csv.
learning_rate:
  _target_: lightning.pytorch.callbacks.LearningRateMonitor
