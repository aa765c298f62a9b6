"""Triangle meshes as arrays of vertices and faces."""
