"""The default solver: a rig computed from the shape, inverse kinematics, then patch ARAP on the surface."""
