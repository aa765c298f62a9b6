"""Training: samplers, losses and optimizers in plain torch, and the Lightning classes that run them."""
