# Needs the tensorboard package. A logger's save_dir defaults to the run directory.
_target_: lightning.pytorch.loggers.TensorBoardLogger
name: tensorboard
version: ""
default_hp_metric: false
