"""The run directory of a job, with its results and provenance."""
