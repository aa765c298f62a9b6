"""The SOAP optimizer, compared with the implementation in pytorch-optimizer."""

import torch
from pytorch_optimizer import SOAP

from iarap.training.optimizers import Soap


def test_soap_on_stack_matches_reference_on_each_matrix():
    initial_stack = torch.randn(2, 4, 4).double()
    gradients = torch.randn(25, 2, 4, 4).double()
    stack = initial_stack.clone().requires_grad_()
    matrices = [matrix.clone().requires_grad_() for matrix in initial_stack]
    optimizer = Soap([stack], lr=0.01, betas=(0.9, 0.95))
    reference_optimizer = SOAP(matrices, lr=0.01, betas=(0.9, 0.95), weight_decay=0, eps=1e-12)
    for stack_gradient in gradients:
        stack.grad = stack_gradient
        for matrix, matrix_gradient in zip(matrices, stack_gradient, strict=True):
            matrix.grad = matrix_gradient
        optimizer.step()
        reference_optimizer.step()
    assert (stack - initial_stack).abs().max() > 0.02
    assert torch.allclose(stack, torch.stack(matrices), atol=1e-5)
