# @package data
discretisation: patches
