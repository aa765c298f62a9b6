# Writes only history.csv and metrics.json to the run directory.
