# @package data
discretisation: marching_cubes
resolution: 128
