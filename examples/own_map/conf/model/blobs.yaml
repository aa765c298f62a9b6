# @package _global_
defaults: [mlp, _self_]

model:
  _target_: blobs.BlobMap
loss:
  stay: {_target_: blobs.compute_displacement_penalty, weight: 0.001}
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.01
  weight_decay: 0.0
