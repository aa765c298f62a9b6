# @package _global_
# The settings common to the method and its baselines. The paper averages over the whole batch, half of
# which is at the endpoints, so the weights of the endpoint terms are halved here.
steps: 40000
model: {architecture: paper, width: 128, depth: 6, frequency: 60.0}
data: {surface: 2500, near: 0, far: 2500, anywhere: 10000, interior: 0}
loss: {tracers: 0, ends: 5000.0, normals: 5.0, far: 1.0}
optimizer: {name: adam, lr: 0.00005, betas: [0.9, 0.999], warmup: 0, decay: 0.0}
