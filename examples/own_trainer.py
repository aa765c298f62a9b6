"""Train a map with a custom Lightning Trainer, TensorBoard and EarlyStopping.

iarap demo
python examples/own_trainer.py demo/figure.ply demo/handles.yaml
"""

import sys

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger

import iarap

shape, handles = sys.argv[1:]
data = iarap.PatchDataModule(shape, handles, radius=0.02, epoch_steps=50)
module = iarap.DeformModule(iarap.MlpMap(width=48), iarap.ArapLoss(ramp=0.2))

checkpointing = ModelCheckpoint(monitor="error/handle_mean")
trainer = Trainer(
    max_epochs=10,
    logger=TensorBoardLogger("runs", name="own_trainer"),
    callbacks=[iarap.DistortionMonitor(), EarlyStopping("error/handle_mean", min_delta=1e-4), checkpointing],
)
trainer.fit(module, data)

module = iarap.DeformModule.load_from_checkpoint(checkpointing.best_model_path, map_location="cpu")
print("The origin is mapped to", module(torch.zeros(1, 3)).tolist())
iarap.save(module.map, "runs/own_trainer/map.safetensors")
iarap.apply("runs/own_trainer/map.safetensors", shape, "runs/own_trainer/posed.ply")
