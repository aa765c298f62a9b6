"""Fields and maps as torch modules. This package does not depend on Lightning, and does no file I/O."""
