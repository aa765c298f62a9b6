# @package _global_
# Minimizes strain at the same volume error, with up to ten times the run time. See best/MODEL.yaml.
