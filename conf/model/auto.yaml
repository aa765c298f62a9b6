# @package _global_
# Selects the model from the shape and the other settings: see docs/commands.md.
defaults: [/job/deform]
