"""Composing, parsing and validating the config tree in conf/, which all interfaces use."""
