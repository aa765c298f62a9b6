"""File readers and writers, with one module or package for each format."""
