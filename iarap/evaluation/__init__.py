"""Comparing results: tables, plots and error maps.

`records` reads one record per run, `groups` aggregates them by their settings, and `report` writes the
output of the table and plot modules. Each public `plot_*` function takes the groups, and yields a file stem
and a Matplotlib figure for every plot that applies to them.
"""
