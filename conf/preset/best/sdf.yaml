# @package _global_
steps: 3500
model: {width: 192, depth: 4, octaves: 8}
data: {surface: 1024, near: 2816, far: 256, pool: 2000000}
optimizer: {lr: 0.01, betas: [0.9, 0.95], decay: 0.5}
