"""Process-wide resources: devices, threads, determinism and memory."""
