"""Volume-preserving morphing (Buonomo, Digne and Chaine 2025) of 2D and 3D solids.

Notation used throughout the package:

- In an array shape, D is the number of spatial dimensions (2 or 3).
- The endpoints are the source solid (end 0, at t = 0) and the target solid (end 1, at t = 1). g0 and g1 are
  their signed distance functions in normalized coordinates.
- An event is a spacetime point (D + 1,), with the time as its last coordinate.
- f(x, t) is the learned field, whose zero set is the shape at time t.
- V = curl D + beta(f) grad u is the velocity, with a vector potential D and a scalar potential u.
- Section, equation and figure numbers refer to the paper's supplement.
"""
