# @package _global_
steps: 10000
model: {architecture: paper, width: 256, depth: 7, octaves: 6}
data: {surface: 16384, near: 0, far: 16384, pool: 2000000}
loss: {supervision: eikonal}
optimizer: {name: adam, lr: 0.0001, betas: [0.9, 0.999], warmup: 0, decay: 0.0, halvings: [1000, 2000, 5000]}
