# Uses one GPU if available, and otherwise the CPU.
# Any argument of Lightning's Trainer can be added: trainer.precision=64.
