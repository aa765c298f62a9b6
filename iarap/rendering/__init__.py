"""Software rendering of shapes, without OpenGL."""
