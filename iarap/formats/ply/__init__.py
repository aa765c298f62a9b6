"""Stanford PLY files, including Gaussian splats."""
