# @package _global_
# Fits a neural SDF.
defaults: [/job/fit]
