"""The input shapes of a job: meshes, point clouds and fields behind one validated interface."""
