# @package data
discretisation: marching_cubes
resolution: 128
levels: [0.02, 0.05, 0.1, 0.2]
